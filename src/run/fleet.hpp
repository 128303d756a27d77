#pragma once

#include "devices/device_watch.hpp"
#include "plan/launch_plan.hpp"
#include "run/agent_link.hpp"
#include "run/crew.hpp"
#include "run/held_output.hpp"
#include "run/node_table.hpp"
#include "run/run.hpp"
#include "wire/blob.hpp"

namespace xdist
{
/// A job's processes as the core knows them. It turns a run's wishes into messages for the agents,
/// and their messages into calls on the run. What comes while no cell runs is held for the next one.
class fleet : public crew
{
public:
    struct process
    {
        int node = 0;
        int slot = 0;
        pid_t pid = 0;
        std::uint64_t memory = 0;
        std::optional<failure> ending;
        /// For a standby rank that is ready: the imports that it really had to run.
        std::optional<strings> imported;
        bool owes_answer = false;
        held_output held;
        blob_receiver results;
    };

    /// The plan is given for this machine. On Slurm it is made from what the nodes report.
    fleet(agent_link& link, cell_options options, launch_context launch, launch_plan plan, std::string id);

    /// Throws if the job cannot go on. `current` is null between cells.
    void handle(int sender, const std::string& address, const message& incoming, run* current, time_point now);
    /// Gives `current` the news that waited for it. Call after anything that can give it new processes.
    void deliver_held(run& current, time_point now);
    void forget_payload();
    void tell_all(const json& order);

    /// Starts a process in every slot, to run the launch context's imports and wait.
    void stand_by();
    /// Asks the standby ranks to show that they live. A cell must not begin on some and find another dead.
    void call_roll();
    /// Kills those that were ready and have not answered. A dead one's slot starts cold.
    void give_up_on_absent();
    bool has_all_answered() const;
    /// Whether an import has done something that a standby rank must not.
    bool is_spoilt() const { return m_spoilt; }
    /// What a sweep's next process imports while its slot is still busy.
    void set_prefetch(strings imports) { m_prefetch = std::move(imports); }

    bool is_assembled() const { return !m_ports.empty(); }
    bool is_disbanding() const { return m_disbanding; }
    const launch_plan& plan() const { return m_plan; }
    const cell_options& options() const { return m_options; }
    const launch_context& launch() const { return m_launch; }
    const node_table& nodes() const { return m_nodes; }
    const std::map<int, process>& processes() const { return m_processes; }

    int process_for(int slot, bool more) override;
    void begin(const std::vector<int>& processes, const cell_request& request, const json& extra) override;
    void tell(const std::vector<int>& processes, const json& order) override;
    void signal(const std::vector<int>& processes, int number) override;
    void fetch(int id, const std::string& path) override;
    void sample() override;
    void disband() override;

private:
    void on_hello(int sender, const std::string& address, const json& hello);
    void on_sample(const json& sample, run* current);
    std::uint64_t gpu_memory_of(int slot, const inventory& devices) const;
    void on_process_news(int id, const message& incoming, run* listener, time_point now);
    void on_report(int id, const json& report, run* listener, time_point now);
    int spawn(int slot, const strings& imports);
    void send_to(const std::vector<int>& processes, json header, std::string_view body = "");
    void broadcast(const json& header);

    agent_link& m_link;
    cell_options m_options;
    launch_context m_launch;
    launch_plan m_plan;
    std::string m_id;
    node_table m_nodes;
    std::vector<int> m_ports;
    std::map<int, process> m_processes;
    int m_next_process = 0;
    /// A rank's process, or the one that a sweep will use next.
    std::map<int, int> m_by_slot;
    std::vector<int> m_handed_out;
    std::vector<std::pair<int, std::string>> m_to_map;
    device_watch m_devices;
    strings m_prefetch;
    bool m_spoilt = false;
    bool m_payload_sent = false;
    bool m_disbanding = false;
};
} // namespace xdist
