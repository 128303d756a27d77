#include "options/command.hpp"
#include "support.hpp"

using namespace xdist;
using namespace xdist::testing;

TEST_CASE("every spelling of an option means the same")
{
    for (const char* line : {"nprocs=2", "nprocs = 2", "nprocs= 2", "nprocs =2", "--nprocs 2", "--nprocs=2", "-n 2",
                             "\tnprocs=2\r\n", "nprocs\u00A0=\u00A02", "nprocs='2' # don't"})
    {
        CAPTURE(line);
        CHECK(parse(line).nprocs == 2);
    }
    CHECK_FALSE(parse("nprocs=auto").nprocs);
}

TEST_CASE("values keep their quoting, lists and repeats")
{
    const auto options =
        parse(R"(args="--lr 0.1 'a b' \"c d\" #e" env=A=1=2 env=B= pull=a, b pull=c gpus=0,2-3 timeout=1.5)");
    CHECK(options.args == strings{"--lr", "0.1", "a b", "c d", "#e"});
    CHECK(options.env == environment{{"A", "1=2"}, {"B", ""}});
    CHECK(options.pull == strings{"a", "b", "c"});
    CHECK(options.gpus == std::vector{0, 2, 3});
    CHECK(options.timeout == 1.5);
    CHECK(parse("args='' nprocs=1").args.empty());
    CHECK(parse("--args '--lr=1' --env A=1").args == strings{"--lr=1"});
}

TEST_CASE("an expanded value cannot become another option")
{
    const auto all = parse_settings("logs={a + b} nprocs=2",
                                    [](const std::string& text, field_use /*use*/) { return text + " nprocs=9"; });
    CHECK(resolve_options({}, all).logs == "{a + b} nprocs=9");
    CHECK(resolve_options({}, all).nprocs == 2);
}

TEST_CASE("a wrong line names the word at fault")
{
    const std::vector<std::pair<const char*, const char*>> cases{{"nproc=2", "did you mean nprocs"},
                                                                 {"gahter=x", "did you mean gather"},
                                                                 {"num_processes=2", "did you mean nprocs"},
                                                                 {"2", "did you mean nprocs"},
                                                                 {"nprocs", "needs a value"},
                                                                 {"nprocs= init=gloo", "needs a value"},
                                                                 {"nprocs=1 -n 2", "given twice"},
                                                                 {"nprocs=1025", "1 to 1024"},
                                                                 {"nprocs=99999999999999999999", "1 to 1024"},
                                                                 {"timeout=nan", "seconds"},
                                                                 {"timeout=0", "seconds"},
                                                                 {"env=A", "NAME=VALUE"},
                                                                 {"env=RANK=1", "set for each rank"},
                                                                 {"push=a.b", "name of a variable"},
                                                                 {"gpus=0,0", "twice"},
                                                                 {"show=0-99999999999", "indices"},
                                                                 {"args=“-v”", "curly"},
                                                                 {"pull=a gather=a", "both"},
                                                                 {"ranks=0", "group="},
                                                                 {"each=a", "as="},
                                                                 {"each=a as=b group=g", "group="},
                                                                 {"each=a as=b pull=c", "gather="}};
    for (const auto& one : cases)
    {
        CAPTURE(one.first);
        CHECK_REFUSED(parse(one.first), one.second);
    }
}

TEST_CASE("a line overrides the defaults, and a sweep ignores those that are for groups")
{
    const auto defaults = parse_settings("nprocs=2 group=main env=A=1 args='a \"b c\"'", unexpanded);
    const auto options = resolve_options(defaults, parse_settings("nprocs=3 env=B=2", unexpanded));
    CHECK((options.nprocs == 3 && options.group == "main" && options.env.size() == 2));
    CHECK(options.given == std::set<std::string>{"nprocs", "env"});
    CHECK(resolve_options(defaults, parse_settings("each=a as=b", unexpanded)).group.empty());
    CHECK(parse(format_settings({{.name = "logs", .value = "a\t{b"}})).logs == "a\t{b");
    CHECK(parse(format_settings(defaults)).args == strings{"a", "b c"});
}

TEST_CASE("a command keeps its options as typed, and expands its other words")
{
    const auto doubled = [](const std::string& text, field_use /*use*/) { return text + text; };
    CHECK(parse_command(" # nothing", doubled).name == "status");
    CHECK(parse_command("config\u00A0args='a  b'", doubled).options == "args='a  b'");
    CHECK(parse_command("export 'a b' -f", doubled).words == strings{"a ba b", "-f-f"});
    CHECK(parse_command("stop group=g", unexpanded).words == strings{"g"});
    CHECK_REFUSED(parse_command("stop a b", unexpanded), "does not take 'b'");
    CHECK_REFUSED(parse_command("stats", unexpanded), "did you mean status?");
    CHECK_REFUSED(parse_command("nprocs=2", unexpanded), "two percent signs");
}

TEST_CASE("a list may be a Python list, and none turns a default off")
{
    CHECK(parse("pull=\"['a', 'b']\"").pull == strings{"a", "b"});
    const auto defaults = parse_settings("group=g ranks=0 nodes=2 slurm=-q pull=a", unexpanded);
    const auto options = resolve_options(defaults, parse_settings("group=none nodes=none pull=none", unexpanded));
    CHECK((options.group.empty() && !options.ranks && !options.nodes && options.pull.empty()));
    CHECK_REFUSED(parse("-n2"), "did you mean nprocs=");
}

TEST_CASE("a field among the arguments is one argument, and one that is all of them is split")
{
    const auto args = [](const char* line)
    {
        const auto fill = [](const std::string& text, field_use /*use*/)
        {
            const environment fields{{"{a + b}", R"(it's "my" dir)"}, {"$all", "-a -b"}};
            return lookup(fields, text).value_or(text);
        };
        return resolve_options({}, parse_settings(line, fill)).args;
    };
    CHECK(args(R"(args="--out {a + b} 'c d'")") == strings{"--out", "it's \"my\" dir", "c d"});
    CHECK(args("args=$all") == strings{"-a", "-b"});
}

TEST_CASE("Python's spellings mean what they do in Python")
{
    const auto options = parse("group=g ranks=-1,0 init=None state=False grace=0");
    CHECK((options.ranks == std::vector{-1, 0} && options.init.empty() && !options.state && options.grace == 0));
    CHECK(parse("group=None").group.empty());
    CHECK_REFUSED(parse("gpus=-1"), "indices");
    CHECK_REFUSED(parse("--noblock"), "background=NAME");
    CHECK_REFUSED(parse("setup=a pull=b"), "starts no ranks");
}

TEST_CASE("a cell's own launcher replaces the configured one")
{
    const auto with = [](const char* defaults, const char* line)
    { return resolve_options(parse_settings(defaults, unexpanded), parse_settings(line, unexpanded)); };
    CHECK(with("nodes=4 slurm=-q allocation=new", "hosts=a,me@b").nodes == 2);
    CHECK(with("hosts=a,b", "ray=ray://head:10001").hosts.empty());
    CHECK(with("ray=auto nodes=2", "slurm=-q").ray.empty());
    CHECK(with("ray=auto nodes=2", "each=a as=b").nodes == 2);
    CHECK(with("hosts=a,b", "each=a as=b").nodes == 2);
    CHECK(with("slurm=-q", "nodes=2 each=a as=b").slurm.size() == 1);
    for (const auto& [defaults, line] :
         {std::pair("hosts=a python=p", "hosts=none"), std::pair("hosts=a", "nodes=none"),
          std::pair("ray=auto nodes=2", "ray=none"), std::pair("nodes=2", "each=a as=b")})
    {
        CHECK_FALSE(with(defaults, line).nodes);
    }
    CHECK_REFUSED(parse("hosts=a ray=auto"), "only one of");
    CHECK_REFUSED(parse("hosts=a,b nodes=3"), "contradicts");
    CHECK_REFUSED(parse("hosts=a,a"), "twice");
    CHECK_REFUSED(parse("python=/usr/bin/python3"), "other machines");
    CHECK_REFUSED(parse("ray=local"), "HOST:PORT");
    CHECK_REFUSED(parse("ray=http://head:8265"), "HOST:PORT");
}

TEST_CASE("any word for off turns an option off, and no word for on becomes a name")
{
    for (const std::string option : {"group", "background", "into", "setup", "logs", "profile", "python", "hosts",
                                     "ray", "slurm", "init", "timeout", "nodes", "restarts", "view", "allocation"})
    {
        CAPTURE(option);
        for (const char* word : {"off", "OFF", "False", "false", "no", "None", "NONE"})
        {
            CHECK(format_settings(parse(fmt::format("{}={}", option, word)).in_effect) == option + "=none");
        }
        for (const char* word : {"on", "True", "YES"})
        {
            CHECK_REFUSED(parse(fmt::format("{}={}", option, word)), "is no switch");
        }
    }
    const auto options = parse("logs=off setup=no slurm=False each=None pull=False verify=YES state=no gpus=off");
    CHECK((options.logs.empty() && options.setup.empty() && !options.nodes && !options.is_sweep()));
    CHECK((options.pull.empty() && options.verify && !options.state && options.gpus == std::vector<int>()));
    CHECK(parse("pull=off,on gather=no args=off").args == strings{"off"});
    CHECK(parse("gather=no").gather == strings{"no"});
    CHECK_REFUSED(parse("pull=True"), "is no switch");
    CHECK_REFUSED(parse("slurm=gpu"), "flags for srun");
    CHECK_REFUSED(parse("group=a\x1B]0"), "control character");
    CHECK(parse_command("auto True", unexpanded).words == strings{"on"});
    CHECK(parse_command("forget off", unexpanded).words == strings{"off"});
    CHECK_REFUSED(parse_command("stop ''", unexpanded), "empty name");
}

TEST_CASE("a tilde is the home wherever it begins a path")
{
    const auto home = lookup(own_environment(), "HOME").value_or("");
    const auto options = parse(R"(logs=~/a profile=~ python=~/p slurm=-o=~/s env=A=/x:~/y env=B=h:~/y )"
                               R"(args="~/a --b=~/c ~key '~' ~ a~/b")");
    CHECK((options.logs == home + "/a" && options.profile == home && options.python == home + "/p"));
    CHECK(options.slurm == strings{"-o=" + home + "/s"});
    CHECK(options.env == environment{{"A", "/x:" + home + "/y"}, {"B", "h:~/y"}});
    CHECK(options.args == strings{home + "/a", "--b=" + home + "/c", "~key", "~", home + "/", "a~/b"});
    CHECK(parse("hosts=a python=~/p").python == "~/p");
    CHECK(parse_command("export ~/t.py", unexpanded).words == strings{home + "/t.py"});
    CHECK_REFUSED(parse("logs=~nobody-at-all/a"), "no user's home");
}

TEST_CASE("a secret is shown as it was typed")
{
    const auto fill = [](const std::string& text, field_use /*use*/)
    { return text.substr(0, text.find('{')) + "hunter2"; };
    CHECK(format_settings(parse_settings(R"(env=A={os.environ["A"]} env=MY_KEY=abc env=TOKENIZERS=1)", fill)) ==
          R"(env=A={os.environ["A"]} env="MY_KEY=…" env=TOKENIZERS=1)");
    CHECK_REFUSED(parse_settings("env={token}", fill), "env={token}: expected");
    CHECK_REFUSED(parse_settings("env=RANK={token}", fill), "env=RANK={token}: ");
}

TEST_CASE("options are told from code")
{
    for (const char* line : {"pull=m", " pull=a, b gather=c # why", "-n 2", "nprocs={n}"})
    {
        CHECK(reads_as_options(line));
    }
    for (const char* line : {"", "# pull=m", "lr=0.1", "state=load()", "timeout=5 * 60", "args='"})
    {
        CHECK_FALSE(reads_as_options(line));
    }
}
