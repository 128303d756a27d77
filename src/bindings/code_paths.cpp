#include <optional>
#include <unordered_map>
#include <unordered_set>

#include <pybind11/stl.h>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
using places = std::unordered_set<std::uint64_t>;
constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;

/// The lines and calls that a function has been seen to run. Once it has stopped learning, a run that comes to any
/// other raises `NewCode` there, before that code has had an effect.
class code_paths
{
public:
    /// `is_foreign` is asked about each frame that strays. A signal's handler, for one, has to run all the same.
    /// `needs_no_vetting` is asked about each line that a vetted run would learn.
    code_paths(py::function is_foreign, py::function needs_no_vetting)
        : m_is_foreign(std::move(is_foreign)), m_needs_no_vetting(std::move(needs_no_vetting))
    {
    }

    /// The places have the same keys in every process.
    const places& seen() const { return m_seen; }

    /// With `vetted`, the run learns only those lines, and strays at any other.
    py::object run(const py::function& function, bool learns, std::optional<places> vetted)
    {
        const PyThreadState* thread = PyThreadState_Get();
        has_strayed = false;
        // A debugger or a profiler has the hooks, and taking them would switch it off.
        if (thread->c_tracefunc != nullptr || thread->c_profilefunc != nullptr)
        {
            return function();
        }
        m_learns = learns;
        m_vetted = std::move(vetted);
        m_is_paused = true;
        m_handled_outside = handled_exception();
        const py::capsule self(this);
        set_hook(PyEval_SetTrace, thread->c_tracefunc, on_line, self.ptr());
        set_hook(PyEval_SetProfile, thread->c_profilefunc, on_call, self.ptr());
        m_is_paused = false;
        PyObject* result = PyObject_CallNoArgs(function.ptr());
        const auto error = result == nullptr ? std::optional<py::error_already_set>(std::in_place) : std::nullopt;
        m_is_paused = true;
        set_hook(PyEval_SetProfile, thread->c_profilefunc, nullptr, nullptr);
        set_hook(PyEval_SetTrace, thread->c_tracefunc, nullptr, nullptr);
        m_vetted.reset();
        m_codes.clear();
        if (error)
        {
            throw py::error_already_set(*error);
        }
        return py::reinterpret_steal<py::object>(result);
    }

    /// Runs code that is no part of the function's, such as a wait whose path depends on timing.
    py::object unseen(const py::function& function)
    {
        const bool was_paused = std::exchange(m_is_paused, true);
        auto result = function();
        m_is_paused = was_paused;
        return result;
    }

    bool has_strayed = false;

private:
    /// Setting a hook runs the audit hooks. If a Stop is raised in one, Python drops it and leaves the hook as it was.
    static void set_hook(void (*set)(Py_tracefunc, PyObject*), const Py_tracefunc& current, Py_tracefunc hook,
                         PyObject* argument)
    {
        set(hook, argument);
        if (current != hook)
        {
            set(hook, argument);
            if (current == hook)
            {
                PyErr_SetInterrupt();
            }
        }
    }

    static code_paths& of(PyObject* capsule)
    {
        return *static_cast<code_paths*>(PyCapsule_GetPointer(capsule, nullptr));
    }

    static int on_line(PyObject* self, PyFrameObject* frame, int event, PyObject* /*argument*/)
    {
        return event == PyTrace_LINE ? of(self).visit(frame, PyFrame_GetLineNumber(frame)) : 0;
    }

    /// A call's place tells the branches of one line apart, as in `x.mean(0) if mixes else x`.
    static int on_call(PyObject* self, PyFrameObject* frame, int event, PyObject* /*argument*/)
    {
        return event == PyTrace_C_CALL ? of(self).visit(frame, -1 - PyFrame_GetLasti(frame)) : 0;
    }

    int visit(PyFrameObject* frame, int place)
    {
        if (m_is_paused)
        {
            return 0;
        }
        const auto key = (key_of(frame) * odd) + static_cast<std::uint64_t>(place);
        if (m_seen.contains(key))
        {
            return 0;
        }
        const bool is_vetted = !m_vetted || place < 0 || m_vetted->contains(key);
        const int may_learn = m_learns && !is_vetted ? ask(m_needs_no_vetting, frame) : static_cast<int>(m_learns);
        if (may_learn > 0)
        {
            m_seen.insert(key);
            return 0;
        }
        return may_learn < 0 ? -1 : stray(frame);
    }

    /// A helper has code objects of its own, and new ones whenever it loads a model again, so a key is made of names.
    std::uint64_t key_of(PyFrameObject* frame)
    {
        auto code = py::reinterpret_steal<py::object>(as_object(PyFrame_GetCode(frame)));
        const auto [entry, is_new] = m_codes.try_emplace(code.ptr(), code, 0);
        if (is_new)
        {
            const auto names = py::str("{} {}").format(code.attr("co_filename"), code.attr("co_qualname"));
            entry->second.second = std::hash<std::string>()(py::bytes(names.attr("encode")("utf-8", "replace")));
        }
        return entry->second.second;
    }

    template <class Object>
    static PyObject* as_object(Object* object)
    {
        return reinterpret_cast<PyObject*>(object);
    }

    /// 1 for yes, 0 for no, and -1 with an error set.
    static int ask(const py::function& question, PyFrameObject* frame)
    {
        const auto answer = py::reinterpret_steal<py::object>(PyObject_CallOneArg(question.ptr(), as_object(frame)));
        return answer ? static_cast<int>(answer.ptr() == Py_True) : -1;
    }

    int stray(PyFrameObject* frame)
    {
        if (const int is_foreign = ask(m_is_foreign, frame); is_foreign != 0)
        {
            return is_foreign > 0 ? 0 : -1;
        }
        has_strayed = m_is_paused = true;
        // Raising in an `except` or a `finally` would skip the clean-up, and replace an error such as a Stop.
        if (handled_exception() != m_handled_outside)
        {
            return 0;
        }
        py::set_error(py::module_::import("xeus_distributed._core").attr("NewCode"), "");
        return -1;
    }

    static const PyObject* handled_exception()
    {
        return py::reinterpret_steal<py::object>(PyErr_GetHandledException()).ptr();
    }

    py::function m_is_foreign;
    py::function m_needs_no_vetting;
    const PyObject* m_handled_outside = nullptr;
    places m_seen;
    std::optional<places> m_vetted;
    /// The code objects of this run, each held so that its address is not used again.
    std::unordered_map<PyObject*, std::pair<py::object, std::uint64_t>> m_codes;
    bool m_learns = false;
    bool m_is_paused = false;
};
} // namespace

void bind_code_paths(py::module_& module)
{
    module.attr("NewCode") = py::reinterpret_steal<py::object>(
        PyErr_NewException("xeus_distributed._core.NewCode", PyExc_BaseException, nullptr));
    py::class_<code_paths>(module, "CodePaths")
        .def(py::init<py::function, py::function>())
        .def("seen", &code_paths::seen)
        .def("run", &code_paths::run)
        .def("unseen", &code_paths::unseen)
        .def_readonly("has_strayed", &code_paths::has_strayed);
}
} // namespace xdist
