#include "session/session.hpp"

#include <pybind11/functional.h>
#include <pybind11/stl.h>

#include "bindings/bindings.hpp"
#include "errors.hpp"
#include "text/printable.hpp"
#include "text/utf8.hpp"

namespace py = pybind11;
using namespace pybind11::literals;

namespace xdist
{
namespace
{
/// Python's parser stores `µ` as the Greek letter, and an option has to mean the same variable.
py::object as_name(const std::string& text)
{
    const bool is_ascii = std::ranges::all_of(text, [](unsigned char c) { return c < 0x80; });
    return is_ascii ? py::str(text) : py::module_::import("unicodedata").attr("normalize")("NFKC", text);
}

py::list as_names(const strings& texts)
{
    py::list names;
    for (const auto& text : texts)
    {
        names.append(as_name(text));
    }
    return names;
}

void translate_errors(std::exception_ptr thrown)
{
    const auto core = [](const char* name) { return py::module_::import("xeus_distributed._core").attr(name); };
    try
    {
        std::rethrow_exception(std::move(thrown));
    }
    catch (const group_lost& error)
    {
        py::set_error(core("GroupLost"), py::cast(error.report()));
    }
    catch (const usage_error& error)
    {
        py::set_error(core("Refusal"), printable(error.what()).c_str());
    }
    catch (const protocol_error& error)
    {
        py::set_error(core("Refusal"), printable(error.what()).c_str());
    }
    catch (const std::system_error& error)
    {
        py::set_error(core("Refusal"), printable(error.what()).c_str());
    }
    catch (const zmq::error_t& error)
    {
        py::set_error(core("Refusal"), fmt::format("cannot open the agent's socket: {}", error.what()).c_str());
    }
}

/// The option line with its secrets, for comparing two cells' options. The line is never shown or stored.
std::string line_with_secrets(const cell_options& options)
{
    auto all = options.in_effect;
    for (auto& one : all)
    {
        one.stand_in.reset();
    }
    return format_settings(all);
}

/// Each option's name and value, with no secret.
std::vector<std::pair<std::string, std::string>> shown_settings(const cell_options& options)
{
    std::vector<std::pair<std::string, std::string>> shown;
    for (const auto& one : options.in_effect)
    {
        shown.emplace_back(one.name, valid_utf8(one.shown()));
    }
    return shown;
}

py::dict stand_ins_of_variables(const cell_options& options)
{
    py::dict stand_ins;
    for (const auto& one : options.in_effect)
    {
        if (one.name == "env")
        {
            stand_ins[py::str(one.value.substr(0, one.value.find('=')))] = one.stand_in;
        }
    }
    return stand_ins;
}

void bind_request(py::module_& module)
{
    py::class_<cell_options>(module, "Options")
        .def_readonly("nprocs", &cell_options::nprocs)
        .def_readonly("split", &cell_options::split)
        .def_readwrite("notebook_gpu", &cell_options::notebook_gpu)
        .def_readonly("autosave", &cell_options::autosave)
        .def_readonly("init", &cell_options::init)
        .def_readonly("args", &cell_options::args)
        .def_property_readonly("env",
                               [](const cell_options& options)
                               {
                                   py::dict entries;
                                   for (const auto& [name, value] : options.env)
                                   {
                                       entries[py::str(name)] = value;
                                   }
                                   return entries;
                               })
        .def_property_readonly("push", [](const cell_options& options) { return as_names(options.push); })
        .def_property_readonly("pull", [](const cell_options& options) { return as_names(options.pull); })
        .def_property_readonly("gather", [](const cell_options& options) { return as_names(options.gather); })
        .def_property_readonly("expressions",
                               [](const cell_options& options)
                               {
                                   py::dict entries;
                                   for (const auto& [name, expression] : options.expressions)
                                   {
                                       entries[as_name(name)] = expression;
                                   }
                                   return entries;
                               })
        .def("with_fallbacks",
             [](const cell_options& options, const std::vector<std::pair<std::string, std::string>>& pairs)
             {
                 settings fallbacks;
                 for (const auto& [name, value] : pairs)
                 {
                     fallbacks.push_back({.name = name, .value = value});
                 }
                 return with_fallbacks(options, fallbacks);
             })
        .def_readonly("accelerate", &cell_options::accelerate)
        .def_readonly("ranks", &cell_options::ranks)
        .def_readonly("group", &cell_options::group)
        .def_readonly("each", &cell_options::each)
        .def_property_readonly("item_name", [](const cell_options& options) { return as_name(options.as); })
        .def_readonly("nodes", &cell_options::nodes)
        .def_readonly("standby", &cell_options::standby)
        .def_readonly("setup", &cell_options::setup)
        .def_readonly("state", &cell_options::state)
        .def_readonly("restarts", &cell_options::restarts)
        .def_readonly("verify", &cell_options::verify)
        .def_readonly("profile", &cell_options::profile)
        .def_readonly("debug", &cell_options::debug)
        .def_readonly("background", &cell_options::background)
        .def_readonly("into", &cell_options::into)
        .def_readonly("store", &cell_options::store)
        .def_readonly("read_only_store", &cell_options::read_only_store)
        .def_readonly("resume", &cell_options::resume)
        .def_readonly("store_limit", &cell_options::store_limit)
        .def_readonly("view", &cell_options::view)
        .def_readonly("resumes_always", &cell_options::resumes_always)
        .def_readonly("stop_after", &cell_options::stop_after)
        .def_property_readonly("autosaves", [](const cell_options& options) { return options.autosave.has_value(); })
        .def_readonly("grace", &cell_options::grace)
        .def_property_readonly("shown", shown_settings)
        .def_property_readonly("line", line_with_secrets)
        .def_property_readonly("env_stand_ins", stand_ins_of_variables)
        .def_readonly("given", &cell_options::given);
    py::class_<environment>(module, "Environment")
        .def(py::init(
            [](const py::dict& entries)
            {
                environment variables;
                for (const auto& [name, value] : entries)
                {
                    variables.emplace(name.cast<std::string>(), value.cast<std::string>());
                }
                return variables;
            }));

    py::class_<cell_request>(module, "Request")
        .def(py::init(
            [](const cell_options& options, const strings& command, const environment& variables)
            {
                cell_request request;
                request.options = options;
                request.program.command = command;
                request.program.variables = variables;
                return request;
            }))
        .def("set_cell",
             [](cell_request& request, const std::string& name, std::string source, std::string description,
                const std::shared_ptr<memory_file>& data)
             {
                 request.module = name;
                 request.source = shared_bytes(std::move(source));
                 request.description = shared_bytes(std::move(description));
                 request.data = data;
             })
        .def("set_imports",
             [](cell_request& request, const strings& followed, const strings& wanted, const std::string& why_cold)
             {
                 request.program.imports = {.followed = followed, .wanted = wanted};
                 request.program.why_cold = why_cold;
             })
        .def(
            "set_installation",
            [](cell_request& request, const std::string& python, const std::string& package, const environment& carried)
            {
                request.program.notebook = {.python = python, .package = package};
                request.program.carried = carried;
            })
        .def("set_needs",
             [](cell_request& request, const strings& command, std::string manifest, std::string files)
             {
                 request.needs = {.command = command,
                                  .manifest = shared_bytes(std::move(manifest)),
                                  .files = shared_bytes(std::move(files))};
             })
        .def("add_source", [](cell_request& request, const std::string& file, const std::string& label,
                              const std::string& text) { (*request.sources)[file] = {.label = label, .text = text}; })
        .def_readwrite("run_id", &cell_request::run_id)
        .def_readwrite("notes", &cell_request::notes)
        .def_readwrite("snapshot", &cell_request::snapshot)
        .def_readwrite("items", &cell_request::items);
}

void bind_front_end_queue(py::module_& module)
{
    py::class_<front_end_queue, std::shared_ptr<front_end_queue>>(module, "FrontEndQueue")
        .def("take",
             [](front_end_queue& queue)
             {
                 py::list entries;
                 for (const auto& [process, topic, content] : queue.take_received())
                 {
                     entries.append(py::make_tuple(process, topic, py::bytes(content.view())));
                 }
                 return entries;
             })
        .def(
            "wait", [](front_end_queue& queue, double seconds)
            { return queue.wait(clock::now() + duration_of(seconds)); }, unlocked())
        .def("send", [](front_end_queue& queue, int process, const std::string& topic, std::string content)
             { queue.send({.process = process, .topic = topic, .content = shared_bytes(std::move(content))}); });
}

py::tuple next_output(running_cell& cell, double seconds)
{
    bool finished = false;
    std::vector<cell_output> batch;
    {
        const py::gil_scoped_release released;
        batch = cell.wait(clock::now() + duration_of(seconds), finished);
    }
    return py::make_tuple(as_list(batch), finished);
}
} // namespace

py::list as_list(const std::vector<cell_output>& batch)
{
    constexpr std::array kinds{"stdout", "stderr", "display", "clear", "live", "prompt", "still"};
    py::list converted;
    for (const auto& output : batch)
    {
        const auto text = [](const std::string& bytes)
        {
            return py::reinterpret_steal<py::str>(
                PyUnicode_DecodeUTF8(bytes.data(), static_cast<py::ssize_t>(bytes.size()), "replace"));
        };
        converted.append(py::make_tuple(kinds.at(static_cast<std::size_t>(output.what)), text(output.text),
                                        text(output.detail), output.task));
    }
    return converted;
}

py::list as_batches(const std::vector<event::metrics>& reported)
{
    py::list batches;
    for (const auto& one : reported)
    {
        batches.append(py::make_tuple(one.task, one.names, py::bytes(one.rows.view())));
    }
    return batches;
}

py::object as_path(const fs::path& path)
{
    return py::module_::import("os").attr("fsdecode")(py::bytes(path.string()));
}

void bind_session(py::module_& module)
{
    module.attr("GroupLost") =
        py::reinterpret_steal<py::object>(PyErr_NewException("xeus_distributed._core.GroupLost", nullptr, nullptr));
    py::register_local_exception_translator(translate_errors);
    bind_request(module);
    bind_front_end_queue(module);
    py::class_<running_cell, std::shared_ptr<running_cell>>(module, "RunningCell")
        .def("wait", next_output)
        .def("interrupt", &running_cell::interrupt)
        .def("answer", &running_cell::answer)
        .def("awaits_answer", &running_cell::awaits_answer)
        .def("take_metrics", [](running_cell& cell) { return as_batches(cell.take_metrics()); })
        .def("run", [](const running_cell& cell) { return cell.run(); })
        .def("front_end_queue",
             [](const running_cell& cell) { return cell.worker() == nullptr ? nullptr : cell.worker()->front_end(); });
    // Python never deletes a session: a fork of the kernel would wait for threads that the fork lacks. See `close`.
    py::class_<session, std::unique_ptr<session, py::nodelete>>(module, "Session")
        .def(py::init([](const std::string& agent_program, double template_seconds)
                      { return new session(agent_program, duration_of(template_seconds)); }))
        .def("parse", &session::parse)
        .def("check_options", &session::check_options)
        .def("configure", [](session& self, std::string_view line, const expander& expand,
                             const std::function<bool(const std::string&)>& is_own_text)
             { return printable(self.configure(line, expand, is_own_text)); })
        .def("check", &session::check, unlocked())
        .def(
            "start", [](session& self, cell_request& request, const std::string& notices, bool can_clear)
            { return self.start(std::move(request), {.notices = notices, .can_clear = can_clear}); }, unlocked())
        .def("start_in_background", &session::start_in_background, unlocked())
        .def(
            "attach",
            [](session& self, const stored_job& job, const environment& variables, const std::string& notices,
               bool can_clear) { return self.attach(job, variables, {.notices = notices, .can_clear = can_clear}); },
            unlocked())
        .def("finish", &session::finish)
        .def("new_folder",
             [](session& self, const environment& variables) { return as_path(self.new_folder(variables)); })
        .def("log_folder", [](session& self) { return as_path(self.last_log_folder()); })
        .def("logs", [](session& self, const strings& words) { return printable(self.logs(words), true); })
        .def("expect", &session::expect, unlocked())
        .def("default_store", &session::default_store)
        .def("has_defaults", &session::has_defaults)
        .def("has_group", &session::has_group)
        .def("stop", &session::stop, unlocked())
        .def("close", &session::close, unlocked())
        .def("status",
             [](const session& self, const environment& variables) { return printable(self.status(variables)); });
}
} // namespace xdist
