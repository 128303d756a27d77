#include "platform/redirected_calls.hpp"

#include <algorithm>
#include <bit>
#include <cstdint>
#include <memory>
#include <span>
#include <string>
#include <utility>
#include <vector>

#include <dlfcn.h>
#include <link.h>
#include <sys/mman.h>
#include <unistd.h>

namespace xdist
{
namespace
{
bool fills_in_a_function(const Elf64_Rela& relocation)
{
    const auto type = ELF64_R_TYPE(relocation.r_info);
#ifdef __aarch64__
    return type == R_AARCH64_JUMP_SLOT || type == R_AARCH64_GLOB_DAT;
#else
    return type == R_X86_64_JUMP_SLOT || type == R_X86_64_GLOB_DAT;
#endif
}

struct loaded_library
{
    std::string name;
    std::uintptr_t base = 0;
    std::span<const Elf64_Phdr> segments;

    bool has(std::uintptr_t address) const
    {
        return std::ranges::any_of(segments, [&](const Elf64_Phdr& one)
                                   { return one.p_type == PT_LOAD && address - base - one.p_vaddr < one.p_memsz; });
    }

    /// The loader protects whole pages only, and leaves the segment's last part of a page writable.
    void write(std::uintptr_t slot, void* function) const
    {
        const auto page_size = static_cast<std::uintptr_t>(::getpagesize());
        const auto page = slot / page_size * page_size;
        const auto locked = std::ranges::find(segments, Elf64_Word{PT_GNU_RELRO}, &Elf64_Phdr::p_type);
        const bool is_locked = locked != segments.end() && page + page_size > base + locked->p_vaddr &&
                               page + page_size <= base + locked->p_vaddr + locked->p_memsz;
        if (::mprotect(std::bit_cast<void*>(page), page_size, PROT_READ | PROT_WRITE) == 0)
        {
            *std::bit_cast<void**>(slot) = function;
            if (is_locked)
            {
                ::mprotect(std::bit_cast<void*>(page), page_size, PROT_READ);
            }
        }
    }

    void redirect(const Elf64_Dyn* dynamic, const std::map<std::string_view, void*>& replacements) const
    {
        std::map<Elf64_Sxword, std::uintptr_t> entries;
        for (; dynamic->d_tag != DT_NULL; ++dynamic)
        {
            entries[dynamic->d_tag] = dynamic->d_un.d_val;
        }
        // glibc adds the base to these addresses only where it may write to them.
        const auto address = [&](Elf64_Sxword tag) { return entries[tag] + (entries[tag] < base ? base : 0); };
        const auto table = [&](Elf64_Sxword start, Elf64_Sxword size)
        { return std::span(std::bit_cast<const Elf64_Rela*>(address(start)), entries[size] / sizeof(Elf64_Rela)); };
        const auto* symbols = std::bit_cast<const Elf64_Sym*>(address(DT_SYMTAB));
        const auto* names = std::bit_cast<const char*>(address(DT_STRTAB));
        for (const auto relocations :
             {table(DT_JMPREL, DT_PLTRELSZ), table(DT_RELA, DT_RELASZ).subspan(entries[DT_RELACOUNT])})
        {
            for (const auto& relocation : relocations)
            {
                const auto& symbol = symbols[ELF64_R_SYM(relocation.r_info)];
                // A library with an address of its own for the function may be where the replacement's call goes.
                if (!fills_in_a_function(relocation) || symbol.st_value != 0)
                {
                    continue;
                }
                if (const auto found = replacements.find(names + symbol.st_name); found != replacements.end())
                {
                    write(base + relocation.r_offset, found->second);
                }
            }
        }
    }
};

std::vector<loaded_library> loaded_libraries()
{
    std::vector<loaded_library> found;
    ::dl_iterate_phdr(
        [](dl_phdr_info* one, std::size_t /*size*/, void* list)
        {
            static_cast<decltype(&found)>(list)->push_back(
                {one->dlpi_name, one->dlpi_addr, {one->dlpi_phdr, one->dlpi_phnum}});
            return 0;
        },
        &found);
    return found;
}

dl_phdr_info first_library()
{
    dl_phdr_info first{};
    ::dl_iterate_phdr(
        [](dl_phdr_info* one, std::size_t /*size*/, void* into)
        {
            *static_cast<dl_phdr_info*>(into) = *one;
            return 1;
        },
        &first);
    return first;
}
} // namespace

void redirected_calls::cover_new_libraries()
{
    const auto counts = first_library();
    if (std::exchange(m_loads, counts.dlpi_adds) == counts.dlpi_adds)
    {
        return;
    }
    // Another library may have taken the address of one that is gone.
    if (std::exchange(m_unloads, counts.dlpi_subs) != counts.dlpi_subs)
    {
        m_covered.clear();
    }
    for (const auto& library : loaded_libraries())
    {
        if (!m_covered.insert(library.segments.data()).second)
        {
            continue;
        }
        // Opening waits for a thread that is still loading the library, and keeps any other from unloading it.
        const std::unique_ptr<void, int (*)(void*)> held(
            ::dlopen(library.name.empty() ? nullptr : library.name.c_str(), RTLD_LAZY | RTLD_NOLOAD), ::dlclose);
        link_map* link = nullptr;
        if (held && ::dlinfo(held.get(), RTLD_DI_LINKMAP, static_cast<void*>(&link)) == 0 &&
            link->l_addr == library.base && !library.has(std::bit_cast<std::uintptr_t>(m_replacements.begin()->second)))
        {
            library.redirect(link->l_ld, m_replacements);
        }
    }
}
} // namespace xdist
