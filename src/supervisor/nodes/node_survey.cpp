#include "supervisor/nodes/node_survey.hpp"

#include <csignal>

#include "launchers/node_python.hpp"
#include "limits.hpp"
#include "messages/codec.hpp"

namespace xdist
{
void node_survey::begin(const cell_request& request, const rank_program& of_job)
{
    if (m_process != 0)
    {
        m_outbox.broadcast(to_agent::send_signal{.processes = {std::exchange(m_process, 0)}, .number = SIGKILL});
    }
    drop_files();
    m_answers.clear();
    m_needs = request.needs;
    if (!m_needs.command.empty() && m_needs.manifest.view() != m_last_passed)
    {
        m_last_passed.clear();
        m_program = of_job;
        m_program.command = m_needs.command;
        m_program.carried = with_overrides(of_job.carried, request.options.env);
        ask_all();
    }
}

void node_survey::ask_all()
{
    m_process = -m_outbox.new_request();
    m_answers.clear();
    m_errors.clear();
    for (int node = 0; node < m_nodes.size(); ++node)
    {
        auto command = m_nodes.command_on(node, m_program);
        command.push_back(m_files == 0 ? "" : m_relay.path_on(node, m_files));
        m_outbox.send(node, to_agent::spawn{.process = m_process,
                                            .command = command,
                                            .variables = m_program.carried,
                                            .template_path = "",
                                            .imports = {}});
        m_outbox.send(node, to_agent::tell{.processes = {m_process}, .order = m_needs.manifest});
    }
}

bool node_survey::take(int node, const from_agent::message& message)
{
    const overloaded note{
        [&](const from_agent::output& one) { keep_end(m_errors[node], one.bytes.view(), limits::kib); },
        [&](const from_agent::report& one)
        { m_answers[node] = std::get<answer>(codec::decode<std::variant<answer>>(from_stream(one.bytes))); },
        [&](const from_agent::exited& one)
        {
            const auto why = one.error.empty() ? last_line(m_errors[node]) : one.error;
            m_answers.try_emplace(node, answer{.problems = {"its Python failed: " + why}, .notices = {}, .wanted = {}});
        },
        [](const auto& /*other*/) {}};
    return std::visit(
        [&](const auto& one)
        {
            if constexpr (requires { one.process; })
            {
                if (one.process == m_process && m_process != 0)
                {
                    note(one);
                }
                return one.process < 0;
            }
            return false;
        },
        message);
}

std::optional<node_survey::result> node_survey::advance()
{
    if (m_process == 0 && m_files != 0 && m_relay.has_arrived(m_files))
    {
        ask_all();
    }
    if (m_process == 0 ? m_files != 0 : std::cmp_less(m_answers.size(), m_nodes.size()))
    {
        return std::nullopt;
    }
    m_process = 0;
    result found{.problem = join(by_node(&answer::problems), "\n"), .notices = by_node(&answer::notices)};
    std::set<std::pair<std::uint64_t, std::uint64_t>> wanted;
    for (const auto& [node, one] : m_answers)
    {
        wanted.insert(one.wanted.begin(), one.wanted.end());
    }
    if (found.problem.empty() && !wanted.empty())
    {
        std::string files;
        for (const auto& [offset, size] : wanted)
        {
            files += m_needs.files.view().substr(offset, size);
        }
        drop_files();
        m_files = m_relay.send(std::make_shared<mapping>(copy_to_memory(files)->path()));
        return std::nullopt;
    }
    drop_files();
    m_last_passed = found.problem.empty() ? m_needs.manifest.str() : "";
    std::erase_if(found.notices, [&](const std::string& text) { return !m_said.insert(text).second; });
    return found;
}

void node_survey::drop_files()
{
    if (m_files != 0)
    {
        m_relay.drop(std::exchange(m_files, 0));
    }
}

/// Each text once, after the names of the nodes that gave it.
strings node_survey::by_node(strings answer::* texts) const
{
    constexpr std::size_t most_names = 8;
    std::map<std::string, strings> nodes_of;
    for (const auto& [node, one] : m_answers)
    {
        for (const auto& text : one.*texts)
        {
            nodes_of[text].push_back(m_nodes.name_of(node));
        }
    }
    strings lines;
    for (auto& [text, names] : nodes_of)
    {
        const auto count = names.size();
        names.resize(std::min(count, most_names));
        lines.push_back(fmt::format("{}{}{}: {}", count == 1 ? "on node " : "on nodes ", join(names, ", "),
                                    count > most_names ? fmt::format(" and {} more", count - most_names) : "", text));
    }
    return lines;
}
} // namespace xdist
