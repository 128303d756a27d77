#include "catalogue/entry.hpp"

#include "messages/codec.hpp"

namespace xdist
{
// The enums are stored by name, so that their values can be reordered.
NLOHMANN_JSON_SERIALIZE_ENUM(entry::kind, {{entry::kind::results, "results"},
                                           {entry::kind::cut_short, "cut_short"},
                                           {entry::kind::unpulled, "unpulled"},
                                           {entry::kind::released, "released"},
                                           {entry::kind::autosave, "autosave"},
                                           {entry::kind::replaced, "replaced"},
                                           {entry::kind::batches, "batches"},
                                           {entry::kind::profile, "profile"},
                                           {entry::kind::resume_point, "resume_point"},
                                           {entry::kind::finished, "finished"}})
NLOHMANN_JSON_SERIALIZE_ENUM(entry::place, {{entry::place::memory, "memory"},
                                            {entry::place::blobs, "blobs"},
                                            {entry::place::one_blob, "one_blob"},
                                            {entry::place::own_file, "own_file"},
                                            {entry::place::elsewhere, "elsewhere"}})

std::string text_of(const entry& described)
{
    return codec::encode(std::variant<entry>(described)).header;
}

entry entry_in(const std::string& text)
{
    return std::get<entry>(codec::decode<std::variant<entry>>({.header = text, .frames = {}}));
}
} // namespace xdist
