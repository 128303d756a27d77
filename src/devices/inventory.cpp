#include "devices/inventory.hpp"

#include <algorithm>
#include <set>

#include <unistd.h>

#include "text/strings.hpp"

namespace xdist
{
namespace
{
visible_gpu identified(const physical_gpu& gpu, const std::string& selector)
{
    const auto own = gpu.memory_by_process.find(::getpid());
    return {.selector = selector,
            .uuid = gpu.uuid,
            .name = gpu.name,
            .total_memory = gpu.total_memory,
            .used_memory = gpu.used_memory,
            .own_memory = own == gpu.memory_by_process.end() ? 0 : own->second,
            .busy = gpu.busy};
}

/// A partitioned GPU is only usable through its instances.
std::vector<visible_gpu> usable_parts(const physical_gpu& gpu, const std::string& selector)
{
    if (!gpu.is_partitioned)
    {
        return {identified(gpu, selector)};
    }
    std::vector<visible_gpu> parts;
    parts.reserve(gpu.instances.size());
    for (const auto& instance : gpu.instances)
    {
        parts.push_back(identified(instance, instance.uuid));
    }
    return parts;
}

/// Returns nothing if the entry is invalid, which ends CUDA's list.
std::optional<std::vector<visible_gpu>> select(const driver_report& driver, const std::string& entry, bool bus_order)
{
    if (const auto index = to_integer(entry))
    {
        if (*index < 0 || std::cmp_greater_equal(*index, driver.gpus.size()))
        {
            return std::nullopt;
        }
        const auto& gpu = driver.gpus[static_cast<std::size_t>(*index)];
        if (bus_order || gpu.is_partitioned)
        {
            return usable_parts(gpu, entry);
        }
        // The index is passed on unresolved, so a rank gets the same GPU from it as the notebook does.
        visible_gpu unknown;
        unknown.selector = entry;
        return std::vector{unknown};
    }
    std::vector<const physical_gpu*> matches;
    const auto consider = [&](const physical_gpu& gpu)
    {
        if (entry.size() > 4 && gpu.uuid.starts_with(entry))
        {
            matches.push_back(&gpu);
        }
    };
    for (const auto& gpu : driver.gpus)
    {
        consider(gpu);
        std::ranges::for_each(gpu.instances, consider);
    }
    if (matches.size() == 1)
    {
        return usable_parts(*matches[0], matches[0]->uuid);
    }
    if (entry.starts_with("MIG-GPU-") && !driver.gpus.empty())
    {
        // Drivers before 470 name an instance MIG-<GPU's UUID>/<instance>/<compute instance>.
        visible_gpu instance;
        instance.selector = instance.uuid = entry;
        return std::vector{instance};
    }
    return std::nullopt;
}
} // namespace

inventory visible_gpus(const driver_report& driver, const environment& variables)
{
    // CUDA numbers the fastest first and breaks ties by bus, so GPUs of one model are in NVML's order.
    const bool bus_order =
        lookup(variables, "CUDA_DEVICE_ORDER") == "PCI_BUS_ID" ||
        std::ranges::all_of(driver.gpus, [&](const auto& gpu) { return gpu.name == driver.gpus[0].name; });
    const auto mask = lookup(variables, "CUDA_VISIBLE_DEVICES");
    strings entries = mask ? split(*mask, ',') : strings();
    for (std::size_t index = 0; !mask && index < driver.gpus.size(); ++index)
    {
        entries.push_back(std::to_string(index));
    }

    inventory result;
    std::set<std::string> seen;
    for (const auto& entry : entries)
    {
        const auto selected = select(driver, std::string(trim(entry)), bus_order);
        if (!selected)
        {
            break;
        }
        for (const auto& gpu : *selected)
        {
            if (!seen.insert(gpu.uuid.empty() ? gpu.selector : gpu.uuid).second)
            {
                result.gpus.clear();
                result.problem = "CUDA_VISIBLE_DEVICES lists a GPU twice, which hides them all";
                return result;
            }
            result.gpus.push_back(gpu);
        }
    }
    if (result.gpus.empty())
    {
        result.problem =
            mask && !driver.gpus.empty() ? fmt::format("CUDA_VISIBLE_DEVICES is '{}'", *mask) : driver.problem;
        if (result.problem.empty())
        {
            result.problem = "the NVIDIA driver lists none";
        }
    }
    return result;
}

void add_tpu_chips(inventory& devices, const environment& variables, const fs::path& pci_devices)
{
    // Google's vendor id also covers its network cards and disks, so the device id decides: v2 to v6e and TPU7x.
    const std::set<std::string, std::less<>> tpu_ids{"0x0027", "0x0056", "0x005e", "0x0062",
                                                     "0x0063", "0x006f", "0x0076"};
    std::error_code ignored;
    for (const auto& device : fs::directory_iterator(pci_devices, ignored))
    {
        if (trim(read_file(device.path() / "vendor")) != "0x1ae0")
        {
            continue;
        }
        if (const std::string id(trim(read_file(device.path() / "device"))); tpu_ids.contains(id))
        {
            devices.tpu_chips.push_back(std::to_string(devices.tpu_chips.size()));
            devices.tpu_has_two_cores = id == "0x0027";
        }
    }
    if (const auto mask = lookup(variables, "TPU_VISIBLE_CHIPS").value_or(""); !mask.empty())
    {
        const auto visible = split(mask, ',');
        std::erase_if(
            devices.tpu_chips, [&](const auto& chip)
            { return std::ranges::none_of(visible, [&](const auto& entry) { return trim(entry) == chip; }); });
    }
    devices.tpu_bounds_are_set = lookup(variables, "TPU_PROCESS_BOUNDS").value_or("1,1,1") != "1,1,1";
}

inventory discover_devices(const environment& variables)
{
    auto result = visible_gpus(query_driver(), variables);
    if (result.gpus.empty())
    {
        add_tpu_chips(result, variables);
    }
    return result;
}
} // namespace xdist
