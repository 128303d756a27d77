#pragma once

#include <span>
#include <vector>

#include "platform/descriptor.hpp"
#include "platform/environment.hpp"

namespace xdist
{
/// TCP connections from every rank to rank 0, found through torchrun's variables.
class peers
{
public:
    explicit peers(const environment& variables);

    int rank() const { return m_rank; }
    int size() const { return m_size; }
    void broadcast(std::span<char> bytes) const;
    /// Sums `values` across the ranks, in place.
    void all_reduce(std::vector<float>& values) const;

private:
    int m_rank;
    int m_size;
    /// Rank 0 has a link to each other rank. Every other rank has one link, to rank 0.
    std::vector<descriptor> m_links;
};
} // namespace xdist
