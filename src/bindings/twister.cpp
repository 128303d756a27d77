// Tells whether a Mersenne Twister of Python's `random` was given a seed.
//
// Each block of 624 words follows from the one before by a step that can be undone, and so can the mixing of a key into
// the first block. A seed is a short key, which the mixing repeats. The system's entropy is a key that fills the block.
#include <algorithm>
#include <array>
#include <cstdint>

#include <pybind11/stl.h>

#include "bindings/bindings.hpp"

namespace xdist
{
namespace
{
constexpr std::size_t words = 624;
constexpr std::size_t middle = 397;
constexpr std::uint32_t top_bit = 0x80000000U;
using block = std::array<std::uint32_t, words>;

constexpr std::uint32_t spread(std::uint32_t word, std::uint32_t factor)
{
    return (word ^ (word >> 30U)) * factor;
}

constexpr block before_any_key = []
{
    block state{19650218U};
    for (std::uint32_t at = 1; at < words; ++at)
    {
        state[at] = spread(state[at - 1], 1812433253U) + at;
    }
    return state;
}();

/// If `state` is a first block, the word of the key that was mixed in at this place, which is 4 or more.
std::uint32_t key_word(const block& state, std::uint32_t at)
{
    const auto after_first_pass = [&](std::uint32_t place)
    { return (state[place] + place) ^ spread(state[place - 1], 1566083941U); };
    return after_first_pass(at) - (before_any_key[at] ^ spread(after_first_pass(at - 1), 1664525U));
}

bool has_short_key(const block& state)
{
    constexpr std::uint32_t first = 4;
    // A text gives 16 words and one more for every four letters.
    constexpr std::uint32_t longest_key = 128;
    const auto wanted = key_word(state, first);
    for (std::uint32_t at = first + 1; at <= first + longest_key; ++at)
    {
        if (key_word(state, at) == wanted && key_word(state, at + 1) == key_word(state, first + 1) &&
            key_word(state, at + 2) == key_word(state, first + 2))
        {
            return true;
        }
    }
    return false;
}

/// The top bit of one earlier word and the other bits of the next, from which the step made `twisted`.
std::uint32_t untwisted(std::uint32_t twisted)
{
    const std::uint32_t was_odd = twisted >> 31U;
    return ((twisted ^ (was_odd * 0x9908b0dfU)) << 1U) | was_odd;
}

void step_back(block& state)
{
    // The step made its last words from words that it had made already, and its first words from earlier ones.
    constexpr std::size_t from_earlier = words - middle;
    block joined;
    for (std::size_t at = from_earlier; at < words; ++at)
    {
        joined[at] = untwisted(state[at] ^ state[at - from_earlier]);
    }
    const auto earlier = [&](std::size_t at) { return (joined[at] & top_bit) | (joined[at - 1] & ~top_bit); };
    for (std::size_t at = 0; at < from_earlier; ++at)
    {
        joined[at] = untwisted(state[at] ^ earlier(at + middle));
    }
    for (std::size_t at = 1; at < words; ++at)
    {
        state[at] = earlier(at);
    }
    // The first word's other bits went into the last word of the same block.
    state[0] = (joined[0] & top_bit) | (untwisted(state[words - 1] ^ state[middle - 1]) & ~top_bit);
}

bool comes_from_a_seed(block state, std::size_t most_blocks)
{
    // Only a first block starts with this word, so there is nothing before it.
    const std::size_t steps = state[0] == top_bit ? 0 : most_blocks;
    for (std::size_t step = 0; step < steps && !has_short_key(state); ++step)
    {
        step_back(state);
    }
    return has_short_key(state);
}
} // namespace

void bind_twister(pybind11::module_& module)
{
    module.def("twister_comes_from_a_seed", comes_from_a_seed, unlocked());
}
} // namespace xdist
