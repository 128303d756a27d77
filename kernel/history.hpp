#pragma once

#include <pybind11/pybind11.h>
#include <xeus/xhistory_manager.hpp>

namespace xdist
{
/// Answers history requests from IPython's own store. xeus's store forgets earlier sessions and ignores `unique`.
class __attribute__((visibility("hidden"))) ipython_history : public xeus::xhistory_manager
{
private:
    template <class... Arguments>
    static nl::json ask(const char* question, const Arguments&... arguments)
    {
        const pybind11::gil_scoped_acquire held;
        const auto reply = pybind11::module_::import("xeus_distributed.kernel.history").attr(question)(arguments...);
        return nl::json::parse(reply.template cast<std::string>());
    }

    // IPython sets its store up, and fills it as it runs each cell.
    void configure_impl() override {}
    void store_inputs_impl(int /*session*/, int /*line*/, const std::string& /*input*/,
                           const std::string& /*output*/) override
    {
    }

    nl::json get_tail_impl(int count, bool raw, bool output) const override { return ask("tail", count, raw, output); }

    nl::json get_range_impl(int session, int start, int stop, bool raw, bool output) const override
    {
        return ask("between", session, start, stop, raw, output);
    }

    nl::json search_impl(const std::string& pattern, bool raw, bool output, int count, bool unique) const override
    {
        return ask("search", pattern, raw, output, count, unique);
    }
};
} // namespace xdist
