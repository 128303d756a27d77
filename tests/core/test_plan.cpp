#include "job/preparation.hpp"
#include "launchers/srun.hpp"
#include "plan/launch_plan.hpp"
#include "support.hpp"
#include "templates/template_pool.hpp"

using namespace xdist;
using namespace xdist::testing;

namespace
{
driver_report driver_with(int count)
{
    driver_report driver;
    for (int index = 0; index < count; ++index)
    {
        auto& gpu = driver.gpus.emplace_back();
        gpu.uuid = fmt::format("GPU-a{}", index);
        gpu.name = "same";
    }
    return driver;
}

std::string visible(const driver_report& driver, const std::string& mask)
{
    strings uuids;
    for (const auto& gpu : visible_gpus(driver, {{"CUDA_VISIBLE_DEVICES", mask}}).gpus)
    {
        uuids.push_back(gpu.uuid);
    }
    return join(uuids, " ");
}

placement place(int node, int nodes, int slot)
{
    return {.node = node,
            .nodes = nodes,
            .slot = slot,
            .master_address = "host",
            .tpu_ports = {},
            .run_id = "id",
            .interface = ""};
}
} // namespace

TEST_CASE("CUDA_VISIBLE_DEVICES is read as CUDA reads it")
{
    const auto driver = driver_with(4);
    CHECK(visible(driver, "2, 0") == "GPU-a2 GPU-a0");
    CHECK(visible(driver, "GPU-a3,1") == "GPU-a3 GPU-a1");
    CHECK(visible(driver, "1,-1,2") == "GPU-a1");
    CHECK(visible(driver, "1,4,2") == "GPU-a1");
    for (const char* hides_all : {"", "GPU-a", "0,0", "1,GPU-a1", "none"})
    {
        CHECK(visible(driver, hides_all).empty());
    }
}

TEST_CASE("TPU chips are counted by their PCI ids")
{
    const scratch_folder bus;
    for (const auto& [slot, device] :
         {std::pair("a", "0x005e"), std::pair("b", "0x005e"), std::pair("network", "0x0042")})
    {
        fs::create_directory(bus.path / slot);
        write_file(bus.path / slot / "vendor", "0x1ae0\n");
        write_file(bus.path / slot / "device", fmt::format("{}\n", device));
    }
    inventory all;
    inventory masked;
    add_tpu_chips(all, {}, bus.path);
    add_tpu_chips(masked, {{"TPU_VISIBLE_CHIPS", "1"}}, bus.path);
    CHECK(all.tpu_chips == strings{"0", "1"});
    CHECK(masked.tpu_chips == strings{"1"});
    CHECK(make_plan(parse(""), all).device_of(1) == "TPU 1");
}

TEST_CASE("JAX's ranks and a sweep's trials get TPU chips of their own")
{
    inventory host;
    host.tpu_chips = {"0", "1", "2", "3"};
    const auto second_of_two = [&](const char* line)
    {
        auto where = place(0, 1, 1);
        where.tpu_ports = {70, 71};
        auto found = rank_variables(make_plan(parse(line), host), where, {});
        return join({found["TPU_VISIBLE_CHIPS"], found["TPU_PROCESS_BOUNDS"], found["TPU_CHIPS_PER_PROCESS_BOUNDS"],
                     found["TPU_PROCESS_ADDRESSES"], found["TPU_PROCESS_PORT"], found["CLOUD_TPU_TASK_ID"]},
                    " ");
    };
    CHECK(second_of_two("nprocs=2 init=jax") == "2,3 2,1,1 1,2,1 localhost:70,localhost:71 71 1");
    CHECK(second_of_two("nprocs=2 init=xla each=a as=b") == "1 1,1,1 1,1,1 localhost:71 71 0");
    CHECK(make_plan(parse("init=jax"), host).port_count() == 6);
    CHECK(make_plan(parse("init=xla"), host).tpus.chips.empty());
    CHECK_REFUSED(make_plan(parse("nprocs=3 init=jax"), host), "use 1 or 2 or 4");
    CHECK_REFUSED(make_plan(parse("nprocs=5 init=jax each=a as=b"), host), "cannot share");
    CHECK_REFUSED(make_plan(parse("nprocs=2 init=xla"), host), "all 4 TPU chips");
    host.tpu_bounds_are_set = true;
    CHECK(make_plan(parse("nprocs=2 init=xla"), host).slots == 2);
    host.tpu_has_two_cores = true;
    CHECK_REFUSED(make_plan(parse("init=xla"), host), "v2 and v3");
}

TEST_CASE("NCCL may not end a group's rank, and JAX may not take most of a shared GPU")
{
    inventory machine;
    machine.gpus.resize(2);
    machine.gpus[0].total_memory = machine.gpus[1].total_memory = 16;
    const auto variable = [&](const char* line, const char* name)
    { return rank_variables(make_plan(parse(line), machine), place(0, 1, 0), {})[name]; };
    CHECK(variable("group=g", "TORCH_NCCL_ENABLE_MONITORING") == "0");
    CHECK(variable("group=g", "NCCL_RUNTIME_CONNECT") == "0");
    CHECK(variable("", "TORCH_NCCL_ENABLE_MONITORING").empty());
    CHECK(variable("", "XLA_PYTHON_CLIENT_PREALLOCATE").empty());
    CHECK(variable("nprocs=3", "XLA_PYTHON_CLIENT_PREALLOCATE") == "false");
    machine.gpus[0].used_memory = 12;
    CHECK(variable("", "XLA_PYTHON_CLIENT_PREALLOCATE") == "false");
}

TEST_CASE("ranks are numbered across nodes, and the notebook's own settings win over defaults")
{
    const auto plan = make_plan(parse("nprocs=4 env=MASTER_PORT=1"), {});
    const auto variables = rank_variables(plan, place(1, 2, 3), {{"OMP_NUM_THREADS", "8"}});
    CHECK((variables.at("RANK") == "7" && variables.at("WORLD_SIZE") == "8" && variables.at("LOCAL_RANK") == "3" &&
           variables.at("MASTER_PORT") == "1"));
    CHECK_FALSE((variables.contains("OMP_NUM_THREADS") || variables.contains("GLOO_SOCKET_IFNAME") ||
                 variables.contains("CUDA_VISIBLE_DEVICES")));
    CHECK(rank_variables(plan, place(0, 1, 0), {}).at("OMP_NUM_THREADS") == "1");
}

TEST_CASE("templates leave half of the free memory alone")
{
    CHECK(templates_fit(2, 8 * limits::gib));
    CHECK_FALSE(templates_fit(2, limits::gib));
}

TEST_CASE("srun's words are understood")
{
    CHECK(queued_job("srun: job 12 queued and waiting for resources\n") == "12");
    CHECK(queued_job("srun: job 12 queued and waiting for resources\nsrun: job 12 has been allocated resources\n")
              .empty());
    CHECK_SAYS(why_srun_ended("srun: error: b: task 1: Killed\n*** STEP 1.0 ON a CANCELLED AT 1 ***"),
               "agent was lost (srun: error: b");
    CHECK_SAYS(
        why_srun_ended("srun: Job step aborted\nsrun: error: b: task 1: Exited\n*** STEP 1.0 ON a CANCELLED AT 1 ***"),
        "was cancelled (*** STEP");
    CHECK_SAYS(why_srun_ended("*** STEP 1.0 ON a CANCELLED AT 1 DUE TO TIME LIMIT ***"), "time limit");
    const std::string aborted = "srun: Job step aborted\nsrun: error: b: task 1: Exited\n";
    CHECK(loss_reported_by_srun(aborted).empty());
    CHECK_SAYS(loss_reported_by_srun(aborted + "*** STEP 1.0 ON a CANCELLED AT 1 ***"), "was cancelled");
    CHECK_SAYS(loss_reported_by_srun("srun: error: b: task 1: Killed\nsrun: Job step aborted"), "agent was lost");
    CHECK_SAYS(loss_reported_by_srun("srun: error: Node failure on b"), "Node failure");
    CHECK_REFUSED(srun_command(parse("nodes=2"), {}), "not on PATH");
    CHECK_REFUSED(srun_command(parse("slurm=-N4"), {}), "-N4");
}

TEST_CASE("each helper of a split cell sees its own GPU under the index of the notebook's")
{
    const auto three = visible_gpus(driver_with(3), {});
    auto options = parse("split=on");
    options.notebook_gpu = 1;
    const auto plan = make_plan(options, three);
    CHECK(plan.helper_masks == strings{"1,0,2", "0,2,1"});
    CHECK_FALSE(plan.shares_gpus);
    CHECK(make_plan(parse("split=on nprocs=4"), three).shares_gpus);
    CHECK(make_plan(parse("split=on gpus=2"), three).helper_masks == strings{"2,1,0"});
    CHECK(make_plan(parse("split=on"), visible_gpus(driver_with(1), {})).slots == 0);
    CHECK(make_plan(parse("split=on"), {}).slots == 0);
    CHECK(make_plan(parse("split=on nprocs=3"), {}).slots == 2);
}
