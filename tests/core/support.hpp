#pragma once

#include <doctest/doctest.h>

#include "errors.hpp"
#include "options/parser.hpp"
#include "platform/files.hpp"

namespace xdist::testing
{
inline std::string unexpanded(const std::string& text, field_use /*use*/)
{
    return text;
}

inline cell_options parse(std::string_view line)
{
    return resolve_options({}, parse_settings(line, unexpanded));
}

struct scratch_folder
{
    scratch_folder() = default;
    scratch_folder(const scratch_folder&) = delete;
    scratch_folder& operator=(const scratch_folder&) = delete;
    ~scratch_folder() { remove_folder(path); }

    fs::path path = make_private_folder("/tmp");
};
} // namespace xdist::testing

// Under clang 22 doctest names test cases by line alone, and the files of a unity build would collide.
#undef DOCTEST_ANONYMOUS
#define DOCTEST_ANONYMOUS(name) DOCTEST_CAT(name, __COUNTER__)

#define CHECK_REFUSED(call, fragment) CHECK_THROWS_WITH_AS(call, doctest::Contains(fragment), xdist::usage_error)
#define CHECK_SAYS(text, fragment) CHECK(doctest::String(std::string(text).c_str()) == doctest::Contains(fragment))
