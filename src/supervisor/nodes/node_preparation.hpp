#pragma once

#include "supervisor/cell/cell_context.hpp"

namespace xdist
{
/// What comes before a cell's launch: the survey of other machines, and then the delivery of the cell's data.
class node_preparation
{
public:
    explicit node_preparation(cell_context& cell) : m_cell(cell) {}

    /// Call after each message. True once the ranks can start.
    bool advance();
    /// Why some node cannot run the cell, or empty.
    const std::string& problem() const { return m_problem; }

private:
    enum class step : std::uint8_t
    {
        not_begun,
        surveying,
        sending
    };

    bool survey();
    bool send_data();

    cell_context& m_cell;
    step m_step = step::not_begun;
    std::string m_problem;
};
} // namespace xdist
