#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "platform/environment.hpp"
#include "text/strings.hpp"

namespace xdist
{
struct setting
{
    std::string name;
    std::string value;
    /// What messages and exports show in place of a value that may be a secret. Otherwise unset.
    std::optional<std::string> stand_in = std::nullopt;

    const std::string& shown() const { return stand_in ? *stand_in : value; }
};
using settings = std::vector<setting>;

/// What a cell asked for. An empty text or optional means that the option has its default.
struct cell_options
{
    std::optional<int> nprocs;
    /// Empty, "on" or "always". The notebook is then one of the `nprocs`, and the ranks are its helpers.
    std::string split;
    /// In a split cell, the visible GPU that has the notebook's model. Unset for a model on the CPU.
    std::optional<int> notebook_gpu = 0;
    std::string init;
    std::optional<std::vector<int>> gpus;
    strings args;
    environment env;
    std::optional<double> timeout;
    strings push;
    strings pull;
    strings gather;
    /// The expression behind each pulled or gathered name that was written as `name=expression` or as an attribute.
    std::map<std::string, std::string> expressions;
    /// In `show` and `ranks`, a negative index counts from the end.
    std::optional<std::vector<int>> show;
    std::string logs;
    bool throttle = true;
    std::string group;
    std::optional<std::vector<int>> ranks;
    std::string each;
    std::string as;
    /// `nodes` has a value whenever the ranks are not simply on this machine.
    std::optional<int> nodes;
    strings slurm;
    bool new_allocation = false;
    strings hosts;
    std::string ray;
    /// The nodes' Python.
    std::string python;
    bool standby = true;
    std::string setup;
    bool state = true;
    double grace = 30;
    int restarts = 0;
    /// Empty, "tabs" or "plain".
    std::string view;
    bool verify = false;
    std::string profile;
    bool debug = false;
    int per_trial = 1;
    std::string background;
    std::string into;
    std::string store;
    /// What store= named, if that takes no more runs. `store` then has the place for the new ones.
    std::string read_only_store;
    std::optional<std::uintmax_t> store_limit;
    bool resume = false;
    /// Whether the cell goes on although its inputs differ from the earlier run's.
    bool resumes_always = false;
    /// In hours.
    std::optional<double> stop_after;
    /// The path of a configuration for accelerate, or "default".
    std::string accelerate;
    /// In minutes. Unset for autosave=off.
    std::optional<double> autosave = 10;
    /// Every setting, defaults included. Options reach another process in this form.
    settings in_effect;
    /// The options written on the cell's own line, as opposed to configured defaults.
    std::set<std::string> given;

    bool is_sweep() const { return !each.empty(); }
    bool has_results() const { return !pull.empty() || !gather.empty(); }
    const char* noun() const { return is_sweep() ? "trial" : "rank"; }
};
} // namespace xdist
