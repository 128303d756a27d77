#include "background/control_server.hpp"

#include <future>
#include <list>

#include <poll.h>

#include "store/record.hpp"

namespace xdist
{
namespace
{
constexpr auto poll_interval = 20ms;

/// Returns once the kernel has mapped the whole outcome, which the kernel shows by closing the connection.
void hand_over(kernel_connection& kernel, const stored_ending& ending, const cell_outcome& outcome)
{
    std::vector<std::shared_ptr<memory_file>> copies;
    const auto share = [&](std::string_view bytes) { return copies.emplace_back(copy_to_memory(bytes))->path(); };
    const auto records = to_records(ending, outcome, [&](const parcel& held) { return share(held.data->view()); });
    kernel.send(from_background::outcome{share(records)});
    for (const auto deadline = clock::now() + 1min; kernel.await(deadline);)
    {
    }
}

bool is_inner_cell_running(supervisor& core)
{
    return core.cell_inside().current_state() != cell_run::state::finished;
}
} // namespace

control_server::control_server(job_runner& runner, const signal_queue& signals)
    : m_runner(runner), m_signals(signals), m_thread(&control_server::accept_until_closed, this)
{
}

control_server::~control_server()
{
    m_is_closing = true;
    m_closing.set();
    m_thread.join();
}

void control_server::accept_until_closed()
{
    std::list<std::future<void>> clients;
    while (!m_is_closing)
    {
        std::array<pollfd, 3> items{
            {{m_runner.listener().get(), POLLIN, 0}, {m_signals.get(), POLLIN, 0}, {m_closing.get(), POLLIN, 0}}};
        ::poll(items.data(), items.size(), sign_of_life_interval / 1ms);
        show_sign_of_life(m_runner.lock());
        if (!m_signals.take().empty())
        {
            // A supervisor that only holds results has nothing else to stop.
            m_runner.outcome() ? m_runner.drop_outcome() : m_runner.worker().interrupt();
        }
        clients.remove_if([](const auto& client) { return client.wait_for(0s) == std::future_status::ready; });
        try
        {
            if (auto socket = accept_own_user(m_runner.listener()))
            {
                clients.push_back(std::async(std::launch::async, &control_server::serve, this, std::move(socket)));
            }
        }
        catch (const std::system_error&)
        {
            // At the limit of threads, the kernel sees its connection close, and the job goes on.
            continue;
        }
    }
}

void control_server::serve(descriptor socket)
{
    kernel_connection kernel(std::move(socket));
    try
    {
        while (!m_is_closing && !kernel.is_closed())
        {
            if (const auto message = kernel.receive(clock::now() + 5 * poll_interval))
            {
                obey(kernel, *message);
            }
        }
    }
    catch (const std::exception& error)
    {
        kernel.send(from_background::refused{error.what()});
    }
}

void control_server::obey(kernel_connection& kernel, const to_background::message& message)
{
    const overloaded act_on{[&](const to_background::cell& sent) { run_inside(kernel, sent); },
                            [&](const to_background::read_unwritten& asked)
                            { kernel.send(m_runner.unwritten(asked.first)); },
                            [&](const to_background::stop& /*asked*/)
                            {
                                m_runner.worker().interrupt();
                                kernel.send(from_background::accepted{});
                            },
                            [&](const to_background::read_outcome& /*asked*/)
                            {
                                if (const auto held = m_runner.outcome())
                                {
                                    hand_over(kernel, held->first, held->second);
                                }
                            },
                            [&](const to_background::drop_outcome& /*asked*/) { m_runner.drop_outcome(); },
                            [](const auto& /*for_an_inner_cell_that_has_ended*/) {}};
    std::visit(act_on, message);
}

void control_server::run_inside(kernel_connection& kernel, const to_background::cell& sent)
{
    auto& worker = m_runner.worker();
    const auto log = worker.new_log();
    event_log::cursor reader(*log);
    auto request = to_request(sent);
    worker.change([&](supervisor& core) { core.submit_inside(std::move(request), log, clock::now()); });
    kernel.send(from_background::accepted{});
    bool is_abandoned = false;
    for (bool has_ended = false; !has_ended;)
    {
        has_ended = log->has_ended();
        for (const auto& one : reader.read())
        {
            kernel.send(from_background::events{shared_bytes(to_record(one.number, one.what))});
        }
        if (is_abandoned)
        {
            reader.wait();
            continue;
        }
        try
        {
            if (const auto message = has_ended ? std::nullopt : kernel.receive(clock::now() + poll_interval))
            {
                obey_inside(*message);
            }
            is_abandoned = kernel.is_closed();
        }
        catch (const std::exception&)
        {
            is_abandoned = true;
        }
        // An abandoned cell is interrupted, since nobody else could stop a cell whose kernel has died.
        if (is_abandoned)
        {
            obey_inside(to_background::interrupt{});
        }
    }
    const auto outcome = worker.change([](supervisor& core) { return core.take_outcome_inside(); });
    if (!is_abandoned)
    {
        hand_over(kernel, ending_of(outcome, clock::now(), 0), outcome);
    }
}

void control_server::obey_inside(const to_background::message& message)
{
    m_runner.worker().change(
        [&](supervisor& core)
        {
            const auto* answer = std::get_if<to_background::answer>(&message);
            if (is_inner_cell_running(core) && answer != nullptr)
            {
                core.cell_inside().answer(answer->task, {.request = answer->request, .text = answer->text});
            }
            if (is_inner_cell_running(core) && std::holds_alternative<to_background::interrupt>(message))
            {
                core.cell_inside().interrupt(clock::now());
            }
        });
}
} // namespace xdist
