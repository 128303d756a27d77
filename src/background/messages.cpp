#include "background/messages.hpp"

#include "options/parser.hpp"

namespace xdist::to_background
{
cell from_request(const cell_request& request)
{
    cell sent{.options = {},
              .command = request.program.command,
              .why_cold = request.program.why_cold,
              .imports = request.program.imports,
              .templates = request.program.templates,
              .notebook = request.program.notebook,
              .carried = request.program.carried,
              .survey_command = request.needs.command,
              .module = request.module,
              .data_path = request.data ? request.data->path() : "",
              .snapshot_path = request.snapshot ? request.snapshot->path() : "",
              .sources = {},
              .items = request.items,
              .notes = request.notes,
              .store = request.options.store,
              .source = request.source,
              .description = request.description,
              .manifest = request.needs.manifest,
              .files = request.needs.files};
    for (const auto& one : request.options.in_effect)
    {
        sent.options.emplace_back(one.name, one.value);
    }
    for (const auto& [file, source] : *request.sources)
    {
        sent.sources[file] = {source.label, source.text};
    }
    return sent;
}

cell_request to_request(const cell& sent)
{
    settings options;
    for (const auto& [name, value] : sent.options)
    {
        options.push_back({.name = name, .value = value});
    }
    cell_request request;
    request.options = resolve_options({}, options);
    request.program.command = sent.command;
    request.program.why_cold = sent.why_cold;
    request.program.imports = sent.imports;
    request.program.templates = sent.templates;
    request.program.notebook = sent.notebook;
    request.program.carried = sent.carried;
    request.needs = {.command = sent.survey_command, .manifest = sent.manifest, .files = sent.files};
    request.module = sent.module;
    request.source = sent.source;
    request.description = sent.description;
    request.data = sent.data_path.empty() ? nullptr : std::make_shared<memory_file>(sent.data_path);
    request.snapshot = sent.snapshot_path.empty() ? nullptr : std::make_shared<memory_file>(sent.snapshot_path);
    request.items = sent.items;
    request.notes = sent.notes;
    for (const auto& [file, source] : sent.sources)
    {
        (*request.sources)[file] = {.label = source.first, .text = source.second};
    }
    return request;
}
} // namespace xdist::to_background
