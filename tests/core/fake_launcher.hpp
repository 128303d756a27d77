#pragma once

#include <functional>
#include <map>
#include <random>

#include "launchers/launcher.hpp"
#include "messages/rank_messages.hpp"
#include "platform/shared_memory.hpp"

namespace xdist::testing
{
/// Agents and ranks that exist only as a schedule on a fake clock. A seed decides every delay and every misbehaviour.
class fake_launcher final : public launcher
{
public:
    enum class behaviour : std::uint8_t
    {
        finishes,
        raises,
        loses_its_peer,
        crashes,
        exits_early,
        writes_garbage,
        hangs,
        handles_the_stop,
        ignores_signals,
        /// As a process does that is stuck in a driver.
        outlives_sigkill,
        crashes_in_clean_up,
        hangs_in_clean_up,
        never_starts
    };

    struct announcement
    {
        int process = 0;
        bool has_pulled_names = false;
        /// False if the rank died before the agent of its remote node was asked for the parcel.
        bool could_be_had = true;
    };

    /// With no nodes it is the local launcher.
    fake_launcher(unsigned seed, int nodes);

    int node_count() const override { return static_cast<int>(m_agents.size()); }
    bool is_remote() const override { return m_is_remote; }
    void start(const start_settings& /*settings*/, agent_listener& /*listener*/) override {}
    void send_signal(int number) override;
    int descriptor_to_watch() const override { return -1; }
    std::optional<launcher_exit> check() override { return std::exchange(m_exit, std::nullopt); }

    void send(int node, const to_agent::message& message);
    std::vector<agent_listener::incoming> receive() { return std::exchange(m_arrived, {}); }
    void after(clock::duration delay, std::function<void()> happening);
    /// Moves the clock to the next happening or the deadline, whichever is first. False if there is neither.
    bool advance(time_point deadline);

    void kill_agents() { end_everything(); }
    /// The agent says and does nothing more, and only SIGKILL ends it.
    void freeze_agent() { m_agents.at(pick(m_agents.size())).is_frozen = true; }
    std::size_t pick(std::size_t count) { return m_random() % count; }
    clock::duration up_to(clock::duration most) { return most * static_cast<int>(pick(1000)) / 1000; }
    std::size_t living_processes() const { return m_ranks.size(); }

    time_point now{1h};
    /// Asked once for each rank and cell.
    std::function<behaviour()> choose = [] { return behaviour::finishes; };
    bool ranks_stay = false;
    bool ranks_have_results = false;
    bool ranks_have_pulled_names = false;
    /// The parcels that ranks have announced since the test last cleared this, each by its unique text.
    std::map<std::string, announcement> announced;
    /// How many ranks have finished with spare copies of the pulled names.
    int spares_offered = 0;
    /// Each signal that a living rank got, with its time.
    std::vector<std::pair<int, time_point>> signals;

private:
    struct agent
    {
        bool is_frozen = false;
        bool has_stopped = false;
        time_point inbound_at;
        time_point outbound_at;
    };

    struct rank
    {
        int node = 0;
        int cell = 0;
        behaviour acts = behaviour::finishes;
        bool is_working = false;
        bool owes_pulled = false;
        bool owes_gathered = false;
    };

    void in_order(time_point& last, std::function<void()> happening);
    void say(int node, const from_agent::message& message);
    void report(int id, const from_rank::message& message);
    void beat(int node);
    void obey(int node, const to_agent::message& message);
    void tell(int id, const to_rank::message& order);
    void begin(int id, const to_rank::run_cell& order);
    void act(int id);
    void while_working(int id, clock::duration delay, const std::function<void()>& happening);
    void deliver_signal(int id, int number);
    void raise(int id, const std::string& summary);
    void announce(int id, bool is_save);
    void save(int id);
    void finish(int id, bool has_succeeded);
    void exit(int id, int code, int signal);
    void stop_agent(int node);
    void end_everything();

    std::mt19937 m_random;
    bool m_is_remote;
    std::vector<agent> m_agents;
    std::map<int, rank> m_ranks;
    std::multimap<time_point, std::function<void()>> m_schedule;
    std::vector<agent_listener::incoming> m_arrived;
    std::map<std::string, std::pair<std::shared_ptr<memory_file>, std::string>> m_parcels_by_path;
    std::optional<launcher_exit> m_exit;
    bool m_has_ended = false;
};
} // namespace xdist::testing
