#include <optional>
#include <unordered_set>

#include "bindings/bindings.hpp"

namespace py = pybind11;

namespace xdist
{
namespace
{
/// The lines and calls that a function has been seen to run. Once it has stopped learning, a run that comes to any
/// other raises `NewCode` there, before that code has had an effect.
class code_paths
{
public:
    /// `is_foreign` is asked about each frame that strays. A signal's handler, for one, has to run all the same.
    explicit code_paths(py::function is_foreign) : m_is_foreign(std::move(is_foreign)) {}

    py::object run(const py::function& function, bool learns)
    {
        const PyThreadState* thread = PyThreadState_Get();
        has_strayed = false;
        // A debugger or a profiler has the hooks, and taking them would switch it off.
        if (thread->c_tracefunc != nullptr || thread->c_profilefunc != nullptr)
        {
            return function();
        }
        m_learns = learns;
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
        // A helper makes new code objects whenever it loads a model again, so their addresses say nothing.
        PyCodeObject* code = PyFrame_GetCode(frame);
        constexpr std::uint64_t odd = 0x9e3779b97f4a7c15;
        auto key = static_cast<std::uint64_t>(PyObject_Hash(code->co_filename));
        key = (key * odd) + static_cast<std::uint64_t>(PyObject_Hash(code->co_qualname));
        key = (key * odd) + static_cast<std::uint64_t>(place);
        Py_DECREF(code);
        if (m_learns)
        {
            m_seen.insert(key);
        }
        return m_learns || m_seen.contains(key) ? 0 : stray(frame);
    }

    int stray(PyFrameObject* frame)
    {
        const auto is_foreign = py::reinterpret_steal<py::object>(
            PyObject_CallOneArg(m_is_foreign.ptr(), static_cast<PyObject*>(static_cast<void*>(frame))));
        if (!is_foreign || is_foreign.ptr() == Py_True)
        {
            return is_foreign ? 0 : -1;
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
    const PyObject* m_handled_outside = nullptr;
    std::unordered_set<std::uint64_t> m_seen;
    bool m_learns = false;
    bool m_is_paused = false;
};
} // namespace

void bind_code_paths(py::module_& module)
{
    module.attr("NewCode") = py::reinterpret_steal<py::object>(
        PyErr_NewException("xeus_distributed._core.NewCode", PyExc_BaseException, nullptr));
    py::class_<code_paths>(module, "CodePaths")
        .def(py::init<py::function>())
        .def("run", &code_paths::run)
        .def("unseen", &code_paths::unseen)
        .def_readonly("has_strayed", &code_paths::has_strayed);
}
} // namespace xdist
