#pragma once

#include "view/charts.hpp"

namespace xdist
{
/// A table of the latest evaluations, each beside the training loss at its step. Empty if there is no evaluation.
drawing draw_evaluations(const curves& reported);
} // namespace xdist
