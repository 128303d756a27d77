// Ranks that train in step, and messages that take any time, on a fake clock.
#include <deque>

#include "fake_launcher.hpp"
#include "supervisor/inner/step_meeting.hpp"
#include "support.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
/// It does what `rank/steps.py` does.
struct stepping_rank
{
    /// How often it reports after each optimizer step.
    int reports_each_step = 0;
    bool has_optimizer = true;
    from_rank::at_step at;
    std::int64_t rounds = 0;
    int reports_made = 0;
    std::optional<to_rank::wait_at_step> order;
    std::deque<to_rank::message> orders;
    std::deque<from_rank::at_step> answers;

    bool is_far_enough() const
    {
        return order && std::pair(at.steps, at.reports) >= std::pair(order->steps, order->reports);
    }

    void obey_next()
    {
        const auto* wait = std::get_if<to_rank::wait_at_step>(&orders.front());
        order = wait == nullptr ? std::nullopt : std::optional(*wait);
        orders.pop_front();
        at.is_waiting = at.is_waiting && is_far_enough();
        tell();
    }

    void tell()
    {
        if (order)
        {
            at.request = order->request;
            answers.push_back(at);
        }
    }

    /// A round ends in a collective, so it cannot end before every peer has come to that.
    void go_on(bool may_end_round)
    {
        if (at.is_waiting || (reports_made == reports_each_step && !may_end_round))
        {
            return;
        }
        if (reports_made == reports_each_step)
        {
            ++rounds;
            reports_made = 0;
            if (!has_optimizer)
            {
                return;
            }
            ++at.steps;
            at.reports = 0;
        }
        else
        {
            ++reports_made;
            ++at.reports;
            at.has_reported = true;
        }
        at.is_waiting = is_far_enough();
        at.is_waiting ? tell() : void();
    }
};

struct training
{
    training(unsigned seed, std::vector<stepping_rank> all)
        : agents(seed, 0), options(parse(fmt::format("nprocs={}", all.size()))),
          nodes(agents, outgoing, options, make_plan(options, {})), processes(nodes, outgoing, {}, "run", false),
          ranks(std::move(all))
    {
        nodes.on_hello(0, "127.0.0.1", {});
        nodes.on_ports(0, {.request = 1, .numbers = {1, 2}});
        for (int slot = 0; std::cmp_less(slot, ranks.size()); ++slot)
        {
            numbers[processes.start_in(slot)] = slot;
        }
        outgoing.take();
    }

    void take_turn(bool wants_meeting)
    {
        const auto index = agents.pick(ranks.size());
        auto& one = ranks[index];
        const auto has_come = [&](const stepping_rank& peer)
        {
            return peer.rounds > one.rounds ||
                   (peer.rounds == one.rounds && !peer.at.is_waiting && peer.reports_made == peer.reports_each_step);
        };
        const auto choice = agents.pick(8);
        if (choice == 0 && !one.orders.empty())
        {
            one.obey_next();
        }
        else if (choice == 1 && !one.answers.empty())
        {
            meeting.on_report(static_cast<int>(index), one.answers.front());
            one.answers.pop_front();
        }
        else
        {
            one.go_on(std::ranges::all_of(ranks, has_come));
        }
        meeting.tick(wants_meeting ? numbers : std::map<int, int>(), agents.now += 2ms);
        for (const auto& [node, message] : outgoing.take())
        {
            const auto& told = std::get<to_agent::tell>(message);
            for (const int process : told.processes)
            {
                ranks.at(static_cast<std::size_t>(process)).orders.push_back(to_rank::decode(told.order));
            }
        }
    }

    fake_launcher agents;
    cell_options options;
    outbox outgoing{1};
    node_table nodes;
    process_table processes;
    step_meeting meeting{processes, outgoing};
    std::vector<stepping_rank> ranks;
    std::map<int, int> numbers;
};

stepping_rank rank_that_reports(int times, bool has_optimizer = true)
{
    stepping_rank one;
    one.reports_each_step = times;
    one.has_optimizer = has_optimizer;
    return one;
}
} // namespace

TEST_CASE("ranks meet at the same step, whoever reports and however late the messages come")
{
    const std::vector<std::vector<stepping_rank>> kinds{
        {rank_that_reports(0), rank_that_reports(0), rank_that_reports(0)},
        {rank_that_reports(1), rank_that_reports(0), rank_that_reports(0)},
        {rank_that_reports(3), rank_that_reports(1)},
        {rank_that_reports(2), rank_that_reports(2)},
        {rank_that_reports(1, false), rank_that_reports(1, false)}};
    for (unsigned seed = 0; seed < 200; ++seed)
    {
        CAPTURE(seed);
        training job(seed, kinds[seed % kinds.size()]);
        for (auto turns = job.agents.pick(200); turns > 0; --turns)
        {
            job.take_turn(false);
        }
        for (const auto deadline = job.agents.now + 10s; !job.meeting.have_all_arrived();)
        {
            REQUIRE(job.agents.now < deadline);
            job.take_turn(true);
        }
        // Orders that are still on their way must not move anyone on.
        for (int turns = 0; turns < 200; ++turns)
        {
            job.take_turn(true);
        }
        for (const auto& one : job.ranks)
        {
            REQUIRE((one.at.is_waiting && one.rounds == job.ranks[0].rounds &&
                     one.reports_made == job.ranks[0].reports_made));
        }
    }
}

TEST_CASE("ranks that can never meet are named, and spend most of their time on the job")
{
    training job(0, {rank_that_reports(0), rank_that_reports(0, false)});
    int turns_held_up = 0;
    constexpr int turns = 100'000;
    for (int turn = 0; turn < turns; ++turn)
    {
        job.take_turn(true);
        turns_held_up += job.ranks[0].at.is_waiting ? 1 : 0;
    }
    CHECK_FALSE(job.meeting.have_all_arrived());
    CHECK(turns_held_up < turns / 3);
    CHECK_SAYS(job.meeting.obstacle(), "rank 1 did not come to the same step as rank 0");
}
