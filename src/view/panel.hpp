#pragma once

#include <cstdint>
#include <vector>

#include "text/strings.hpp"
#include "view/cell_output.hpp"
#include "view/charts.hpp"

namespace xdist
{
struct panel_row
{
    int index = 0;
    std::string state;
    std::string device;
    double seconds = 0;
    std::uint64_t memory = 0;
    std::uint64_t gpu_memory = 0;
    /// A trial's item, and its gathered numbers or its error.
    std::string note;
    /// The colour of the trial's line, if the row is a trial that has been drawn.
    const char* colour = nullptr;
    bool stands_out = false;
};

struct panel
{
    std::string noun;
    /// Empty while the cell is too young for a panel; live lines show all the same.
    std::vector<panel_row> rows;
    double seconds = 0;
    /// What the whole cell waits for, such as Slurm's queue.
    std::string waiting;
    strings live_lines;
    /// Only a background job's panel has a title and its latest finished lines.
    std::string title;
    strings last_lines;
    std::string footer;
    std::string straggler;
    drawing charts;
    drawing evaluations;
    drawing panes;
};

/// The panel of a running cell. Its HTML takes its colours from the page, so it suits any theme.
cell_output render_live(const panel& state);
/// What is left in the notebook: the last state in brief, with the charts and tabs.
cell_output render_summary(const panel& state, bool with_rows);
} // namespace xdist
