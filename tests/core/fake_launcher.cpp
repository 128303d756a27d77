#include "fake_launcher.hpp"

#include <algorithm>
#include <csignal>

#include "catalogue/entry.hpp"
#include "platform/signals.hpp"

namespace xdist::testing
{
fake_launcher::fake_launcher(unsigned seed, int nodes)
    : m_random(seed), m_is_remote(nodes > 0), m_agents(static_cast<std::size_t>(std::max(nodes, 1)))
{
    for (int node = 0; node < node_count(); ++node)
    {
        after(up_to(m_is_remote ? 3s : 20ms),
              [this, node]
              {
                  from_agent::hello hello;
                  hello.name = fmt::format("node{}", node);
                  hello.cpus = 8;
                  say(node, hello);
                  beat(node);
              });
    }
}

void fake_launcher::after(clock::duration delay, std::function<void()> happening)
{
    m_schedule.emplace(now + delay, std::move(happening));
}

bool fake_launcher::advance(time_point deadline)
{
    if (m_schedule.empty() || m_schedule.begin()->first > deadline)
    {
        now = deadline == never ? now : std::max(now, deadline);
        return deadline != never;
    }
    // Several things may happen before the supervisor gets its turn.
    for (auto count = 1 + pick(3); count > 0 && !m_schedule.empty() && m_schedule.begin()->first <= deadline; --count)
    {
        const auto next = m_schedule.extract(m_schedule.begin());
        now = next.key();
        next.mapped()();
        deadline = std::min(deadline, now + 1ms);
    }
    return true;
}

/// A connection delays each message, and never reorders two.
void fake_launcher::in_order(time_point& last, std::function<void()> happening)
{
    last = std::max(last, now + up_to(pick(10) == 0 ? 100ms : 1ms));
    m_schedule.emplace(last, std::move(happening));
}

void fake_launcher::say(int node, const from_agent::message& message)
{
    if (auto& sender = m_agents.at(static_cast<std::size_t>(node)); !sender.is_frozen && !sender.has_stopped)
    {
        in_order(sender.outbound_at, [this, node, raw = from_agent::encode(message)]
                 { m_arrived.push_back({.node = node, .address = "127.0.0.1", .message = raw}); });
    }
}

void fake_launcher::report(int id, const from_rank::message& message)
{
    say(m_ranks.at(id).node, from_agent::report{.process = id, .bytes = from_rank::encode(message)});
}

void fake_launcher::beat(int node)
{
    if (m_is_remote && !m_has_ended)
    {
        say(node, from_agent::heartbeat{});
        after(3s, [this, node] { beat(node); });
    }
}

void fake_launcher::send(int node, const to_agent::message& message)
{
    auto& receiver = m_agents.at(static_cast<std::size_t>(node));
    in_order(receiver.inbound_at,
             [this, node, message, &receiver]
             {
                 if (!receiver.is_frozen && !receiver.has_stopped)
                 {
                     obey(node, message);
                 }
             });
}

void fake_launcher::obey(int node, const to_agent::message& message)
{
    const auto tell_each = [&](const auto& command)
    {
        for (const int id : command.processes)
        {
            tell(id, to_rank::decode(command.order));
        }
    };
    const overloaded act_on{
        [&](const to_agent::reserve_ports& asked)
        { say(node, from_agent::ports{asked.request, std::vector(static_cast<std::size_t>(asked.count), 1)}); },
        [&](const to_agent::spawn& asked)
        {
            m_ranks[asked.process].node = node;
            say(node, from_agent::spawned{.process = asked.process, .pid = 100 + asked.process});
        },
        [&](const to_agent::begin_cell& asked) { tell_each(asked); },
        [&](const to_agent::tell& asked) { tell_each(asked); },
        [&](const to_agent::send_signal& asked)
        {
            for (const int id : asked.processes)
            {
                deliver_signal(id, asked.number);
            }
        },
        [&](const to_agent::fetch& asked)
        {
            const auto& text = m_parcels_by_path.at(asked.path).second;
            if (auto& one = announced.at(text); !m_ranks.contains(one.process))
            {
                one.could_be_had = false;
                say(node, from_agent::fetch_failed{.request = asked.request, .error = "no such file"});
                return;
            }
            const shared_bytes whole(text);
            say(node,
                data_chunk{.request = asked.request, .offset = 0, .total = text.size(), .bytes = whole.part(0, 3)});
            say(node,
                data_chunk{.request = asked.request, .offset = 3, .total = text.size(), .bytes = whole.part(3, 99)});
        },
        [&](const to_agent::wind_down& /*asked*/) { after(up_to(3s), [this, node] { stop_agent(node); }); },
        [&](const to_agent::stop& /*asked*/) { stop_agent(node); },
        [](const auto& /*needs_no_answer*/) {}};
    std::visit(act_on, message);
}

void fake_launcher::tell(int id, const to_rank::message& order)
{
    if (!m_ranks.contains(id))
    {
        return;
    }
    const auto acts = m_ranks.at(id).acts;
    const overloaded act_on{[&](const to_rank::run_cell& asked) { begin(id, asked); },
                            [&](const to_rank::shut_down& /*asked*/)
                            { after(up_to(3s), [this, id] { exit(id, 0, 0); }); },
                            [&](const to_rank::save& /*asked*/) { save(id); },
                            [&](const to_rank::release& /*asked*/)
                            {
                                if (!ranks_stay)
                                {
                                    after(up_to(50ms), [this, id] { exit(id, 0, 0); });
                                }
                            },
                            [&](const to_rank::stopping& asked)
                            {
                                if (acts == behaviour::handles_the_stop && m_ranks.at(id).is_working)
                                {
                                    report(id, from_rank::handling{asked.cell, true, false});
                                    while_working(id, up_to(40s), [this, id] { finish(id, true); });
                                }
                            },
                            [](const auto& /*other*/) {}};
    std::visit(act_on, order);
}

void fake_launcher::while_working(int id, clock::duration delay, const std::function<void()>& happening)
{
    after(delay,
          [this, id, happening, cell = m_ranks.at(id).cell]
          {
              if (m_ranks.contains(id) && m_ranks.at(id).is_working && m_ranks.at(id).cell == cell)
              {
                  happening();
              }
          });
}

void fake_launcher::begin(int id, const to_rank::run_cell& order)
{
    const int cell = order.cell;
    auto& one = m_ranks.at(id);
    one = {.node = one.node,
           .cell = cell,
           .acts = choose(),
           .is_working = true,
           .owes_pulled = order.owes_pulled,
           .owes_gathered = order.owes_gathered};
    if (one.acts == behaviour::never_starts)
    {
        return;
    }
    while_working(id, up_to(200ms),
                  [this, id, cell]
                  {
                      report(id, from_rank::started{cell});
                      say(m_ranks.at(id).node, from_agent::output{.process = id, .bytes = shared_bytes("line\n")});
                      while_working(id, up_to(pick(2) == 0 ? 3s : 100ms), [this, id] { act(id); });
                  });
}

void fake_launcher::act(int id)
{
    switch (const auto& one = m_ranks.at(id); one.acts)
    {
    case behaviour::finishes: finish(id, true); break;
    case behaviour::raises: raise(id, "ValueError"); break;
    case behaviour::loses_its_peer: raise(id, "gloo: Connection closed by peer"); break;
    case behaviour::crashes: exit(id, 0, SIGSEGV); break;
    case behaviour::crashes_in_clean_up:
        announce(id, false);
        after(up_to(500ms), [this, id] { exit(id, 0, SIGSEGV); });
        break;
    case behaviour::hangs_in_clean_up: announce(id, false); break;
    case behaviour::exits_early: exit(id, 0, 0); break;
    case behaviour::writes_garbage: say(one.node, from_agent::report{id, shared_bytes("garbage\n")}); break;
    default: break;
    }
}

void fake_launcher::deliver_signal(int id, int number)
{
    if (!m_ranks.contains(id) || number == stack_signal || m_ranks.at(id).acts == behaviour::outlives_sigkill)
    {
        return;
    }
    signals.emplace_back(number, now);
    auto& one = m_ranks.at(id);
    if (number == SIGKILL || (number == SIGTERM && one.acts != behaviour::ignores_signals))
    {
        exit(id, 0, number);
    }
    else if (number == SIGINT && one.is_working && one.acts <= behaviour::hangs)
    {
        raise(id, "KeyboardInterrupt");
    }
}

void fake_launcher::raise(int id, const std::string& summary)
{
    auto& one = m_ranks.at(id);
    one.is_working = false;
    report(id,
           from_rank::error{.cell = one.cell, .summary = summary, .traceback = "", .signature = "", .exit_code = 1});
    save(id);
    finish(id, false);
}

void fake_launcher::announce(int id, bool is_save)
{
    const auto& one = m_ranks.at(id);
    if (!is_save && !one.owes_pulled && !one.owes_gathered)
    {
        return;
    }
    const auto number = static_cast<int>(m_parcels_by_path.size());
    const auto text = fmt::format("parcel {}", number);
    const auto file = copy_to_memory(text);
    m_parcels_by_path[file->path()] = {file, text};
    announced[text] = {.process = id, .has_pulled_names = is_save ? ranks_have_pulled_names : one.owes_pulled};
    entry described;
    described.what = is_save ? entry::kind::cut_short : entry::kind::results;
    report(id, from_rank::packed{.cell = one.cell,
                                 .request = number + 1,
                                 .path = file->path(),
                                 .is_save = is_save,
                                 .described = text_of(described)});
}

void fake_launcher::save(int id)
{
    if (ranks_have_results)
    {
        report(id, from_rank::saving{m_ranks.at(id).cell});
        announce(id, true);
        report(id, from_rank::saved{m_ranks.at(id).cell});
    }
}

void fake_launcher::finish(int id, bool has_succeeded)
{
    auto& one = m_ranks.at(id);
    one.is_working = false;
    if (has_succeeded)
    {
        announce(id, false);
    }
    const bool has_spare = has_succeeded && ranks_have_pulled_names && !one.owes_pulled;
    spares_offered += has_spare ? 1 : 0;
    report(
        id,
        from_rank::finished{
            .cell = one.cell, .hosts_store = id == 0, .has_spare = has_spare, .value = {}, .notes = {}, .weights = {}});
}

void fake_launcher::exit(int id, int code, int signal)
{
    if (const auto ended = m_ranks.extract(id))
    {
        say(ended.mapped().node, from_agent::exited{.process = id, .code = code, .signal = signal, .error = ""});
    }
}

void fake_launcher::stop_agent(int node)
{
    m_agents.at(static_cast<std::size_t>(node)).has_stopped = true;
    std::erase_if(m_ranks, [&](const auto& entry) { return entry.second.node == node; });
    if (std::ranges::all_of(m_agents, &agent::has_stopped) && !std::exchange(m_has_ended, true))
    {
        after(up_to(20ms), [this] { m_exit = {.cause = "the agents died", .was_cancelled = false, .remarks = ""}; });
    }
}

void fake_launcher::end_everything()
{
    for (int node = 0; node < node_count(); ++node)
    {
        stop_agent(node);
    }
}

void fake_launcher::send_signal(int number)
{
    if (number == SIGKILL || std::ranges::none_of(m_agents, &agent::is_frozen))
    {
        after(up_to(50ms), [this] { end_everything(); });
    }
}
} // namespace xdist::testing
