#pragma once

#include "text/strings.hpp"
#include "view/curves.hpp"

namespace xdist
{
/// A part of a panel, as plain text and as HTML.
struct drawing
{
    strings plain;
    std::string html;
};

/// The pictures are images, which a notebook shows even when it is not trusted. Their colours suit any theme.
drawing draw_charts(const curves& reported, const char* noun = "trial");
const char* colour_of_trial(int trial);
std::string number_text(double value, int digits = 4);
/// A metric's name on one short line.
std::string shown_name(const metric& shown);
} // namespace xdist
