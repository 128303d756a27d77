#include <random>

#include "output/log_tails.hpp"
#include "support.hpp"
#include "text/utf8.hpp"
#include "view/console.hpp"
#include "view/log_writer.hpp"
#include "view/panel.hpp"
#include "view/screen.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
strings assemble(const strings& pieces, std::size_t longest = 1000)
{
    strings lines;
    const auto keep = [&](std::string_view line) { lines.emplace_back(line); };
    line_assembler assembler(longest);
    for (const auto& piece : pieces)
    {
        assembler.feed(piece, keep);
    }
    assembler.finish(keep);
    return lines;
}

std::string text_of(const std::vector<cell_output>& events)
{
    std::string text;
    for (const auto& event : events)
    {
        text += event.text;
    }
    return text;
}
} // namespace

TEST_CASE("a line ends in its last state")
{
    CHECK(assemble({"a\r\nb\n\nc"}) == strings{"a", "b", "", "c"});
    CHECK(assemble({"10%\r50%\r100%\n"}) == strings{"100%"});
    CHECK(assemble({"café\b\bt\n", "kept\b\b\n"}) == strings{"cat", "kept"});
    CHECK(assemble({"bar\r   \r"}).empty());
    CHECK(assemble({"\x1B[2K\x1B[A\x1B[31mred\n"}) == strings{"\x1B[31mred"});
    CHECK(assemble({"\xED\xA0\x80 \xC0\xAF"}) == strings{"��� ��"});
    CHECK(assemble({"abcé!\n"}, 4) == strings{"abc … [3 B more of this line only in the log]"});
}

TEST_CASE("any split of a byte stream gives the same valid lines")
{
    const strings alphabet{"a",  " ",    "\n",       "\r",    "\b", "é",
                           "😀", "\xFF", "\xE2\x82", "\x1B[", "1m", std::string(1, '\0')};
    for (unsigned seed = 0; seed < 2000; ++seed)
    {
        std::mt19937 random(seed);
        std::string bytes;
        while (bytes.size() < 60)
        {
            bytes += alphabet[random() % alphabet.size()];
        }
        strings pieces;
        for (std::size_t at = 0; at < bytes.size(); at += pieces.back().size())
        {
            pieces.push_back(bytes.substr(at, 1 + (random() % 5)));
        }
        CAPTURE(seed);
        const auto whole = assemble({bytes}, 12);
        REQUIRE(assemble(pieces, 12) == whole);
        REQUIRE(valid_utf8(join(whole, "\n")) == join(whole, "\n"));
    }
}

TEST_CASE("a flood stays under Jupyter's limit and does not silence a quiet rank")
{
    const scratch_folder folder;
    auto now = clock::now();
    console output(parse("nprocs=2"), folder.path, now);
    event_log events;
    log_writer writer(events, {.path = folder.path, .claim = {}, .notice = ""});
    events.append(event::launched{.tasks = 2});
    const auto write = [&](int task, const std::string& text)
    {
        events.append(event::output{.task = task, .bytes = shared_bytes(text)});
        output.write({.task = task, .stream = 0, .bytes = shared_bytes(std::string(text))}, now);
    };
    std::string flood;
    for (int line = 0; line < 500; ++line)
    {
        flood += std::string(99, 'x') + '\n';
    }
    std::string shown;
    for (int step = 0; step < 150; ++step, now += 20ms)
    {
        write(0, flood);
        write(1, fmt::format("step {}\n", step));
        output.tick(now);
        shown += text_of(output.take_output());
    }
    CHECK(shown.size() < 2'000'000);
    CHECK_SAYS(shown, "[rank 1] step 149\n");
    CHECK_SAYS(output.live_lines().at(0), "held back");
    write(0, "the end\n");
    output.finish(now);
    const auto end = text_of(output.take_output());
    CHECK_SAYS(end, "lines only in");
    CHECK(end.ends_with("[rank 0] the end\n"));
    writer.write_unread();
    CHECK(fs::file_size(log_path(folder.path, 0, 0)) == (150 * flood.size()) + 8);
}

TEST_CASE("ranks that begin after another has flooded show their start, within Jupyter's limit")
{
    const auto now = clock::now();
    console output(parse("nprocs=2"), "logs", now);
    std::string flood;
    for (int line = 0; line < 1000; ++line)
    {
        flood += fmt::format("line {}\n", line);
    }
    const auto write = [&](int task)
    { output.write({.task = task, .stream = 0, .bytes = shared_bytes(std::string(flood))}, now); };
    for (int round = 0; round < 100; ++round)
    {
        write(0);
    }
    for (int task = 1; task < 2000; ++task)
    {
        write(task);
    }
    const auto shown = text_of(output.take_output());
    CHECK_SAYS(shown, "[rank 1] line 0\n[rank 1] line 1\n");
    CHECK_SAYS(shown, "[rank 255] line 30\n");
    CHECK(shown.find("[rank 1] line 999\n") == std::string::npos);
    CHECK(shown.size() < 1'300'000);
}

TEST_CASE("a log stops at its cap and says so once")
{
    const scratch_folder folder;
    rank_logs logs(folder.path, 1, 5);
    CHECK_FALSE(logs.append(0, 1, "abc"));
    CHECK_SAYS(logs.append(0, 1, "defg").value_or(""), "reached 5 B");
    CHECK_FALSE(logs.append(0, 1, "h"));
    CHECK(read_file(logs.path(0, 1)) == "abcde");
}

TEST_CASE("empty logs are made only on request, and never over written ones")
{
    const scratch_folder folder;
    rank_logs logs(folder.path / "logs", 2);
    CHECK(fs::is_empty(folder.path));
    logs.append(1, 0, "kept");
    CHECK_FALSE(logs.create_files());
    CHECK(fs::file_size(logs.path(0, 1)) == 0);
    CHECK(read_file(logs.path(1, 0)) == "kept");
}

TEST_CASE("the end of a log is whole labelled lines in their last state")
{
    const scratch_folder folder;
    rank_logs logs(folder.path, 3);
    CHECK_SAYS(log_tails(logs, "rank", {}), "hold nothing");
    logs.append(0, 1, "\n1%\r2%\nend");
    CHECK(log_tails(logs, "trial", {}).ends_with("--- rank-0.stderr\n[trial 0] \n[trial 0] 2%\n[trial 0] end\n"));
    for (int line = 0; line < 3000; ++line)
    {
        logs.append(1, 0, fmt::format("{}\n", line));
    }
    CHECK_SAYS(log_tails(logs, "rank", {"1"}), "--- rank-1.stdout, after its first 4 KiB\n[rank 1] 1000\n");
    logs.append(2, 0, std::string(limits::mib, 'x') + '\n');
    CHECK(log_tails(logs, "rank", {"2"}).ends_with("xxx\n"));
    logs.append(2, 0, "short\n");
    CHECK(log_tails(logs, "rank", {"2"}).ends_with(" MiB\n[rank 2] short\n"));
    CHECK_REFUSED(log_tails(logs, "rank", {"-1"}), "from 0 to 2");
}

TEST_CASE("one rank's clear redraws the others' output, at a bounded rate")
{
    using enum cell_output::kind;
    const auto now = clock::now();
    const cell_output first_clears{.what = clear, .text = "[rank 0] ", .detail = "", .task = 0};
    screen cell("notice\n");
    CHECK(cell.pass({{.what = out, .text = "[rank 0] a\n[rank 1] b\n", .detail = ""},
                     {.what = display, .text = "zero", .detail = "{}", .task = 0},
                     {.what = display, .text = "one", .detail = "{}", .task = 1}},
                    now, false)
              .size() == 3);
    const auto redrawn = cell.pass({first_clears}, now, false);
    CHECK(redrawn.at(0).what == clear);
    CHECK(text_of(redrawn) == "notice\n[rank 1] b\none");
    CHECK(cell.pass({first_clears, {.what = out, .text = "[rank 0] c\n", .detail = ""}}, now + 1ms, false).empty());
    CHECK(cell.redraw_at() == now + 100ms);
    CHECK(text_of(cell.pass({}, now + 2ms, true)) == "notice\n[rank 1] b\none[rank 0] c\n");
}

TEST_CASE("the panel stays short at 64 ranks and escapes their text")
{
    panel state;
    state.noun = "rank";
    state.seconds = 61;
    state.live_lines = strings(64, "<b>");
    for (int rank = 0; rank < 64; ++rank)
    {
        state.rows.push_back({.index = rank, .state = rank < 60 ? "done" : "running", .device = "CPU", .note = ""});
    }
    const auto live = render_live(state);
    CHECK(split(live.text, '\n').size() <= 18);
    CHECK_SAYS(live.text, "rank 63  running");
    CHECK_FALSE(contains(live.detail, "<b>"));
    CHECK(render_summary(state, false).text == "64 ranks: 60 done, 4 running · 1 min 1 s");
}
