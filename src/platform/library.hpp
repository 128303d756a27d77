#pragma once

#include <initializer_list>
#include <stdexcept>
#include <string>

#include <dlfcn.h>
#include <link.h>

namespace xdist
{
/// A shared library that is loaded at run time and never unloaded, since GPU libraries leave threads behind.
class library
{
public:
    /// Takes the first of `names` that loads.
    library(std::initializer_list<const char*> names, int flags = RTLD_NOW)
    {
        for (const char* name : names)
        {
            if (m_handle == nullptr)
            {
                m_handle = ::dlopen(name, flags);
            }
        }
    }

    explicit operator bool() const { return m_handle != nullptr; }

    /// The file that was loaded.
    std::string path() const
    {
        const link_map* entry = nullptr;
        return ::dlinfo(m_handle, RTLD_DI_LINKMAP, static_cast<void*>(&entry)) == 0 ? entry->l_name : "";
    }

    /// Null if the library has no such function.
    template <class Function>
    Function* find(const char* name) const
    {
        return m_handle == nullptr ? nullptr : reinterpret_cast<Function*>(::dlsym(m_handle, name));
    }

    template <class Function>
    Function* require(const char* name) const
    {
        if (auto* function = find<Function>(name))
        {
            return function;
        }
        throw std::runtime_error(std::string("the installed library is too old: it has no ") + name);
    }

private:
    void* m_handle = nullptr;
};
} // namespace xdist

/// A function of `loaded`, with the type that its header declares.
#define XDIST_SYMBOL(loaded, name) (loaded).require<decltype(name)>(#name)
