pybind11_add_module(_core NO_EXTRAS module.cpp catalogue.cpp code_paths.cpp jobs.cpp line_writer.cpp module_state.cpp module_watch.cpp object_graph.cpp object_parts.cpp outcome.cpp own_modules.cpp read_log.cpp saves.cpp session.cpp set_table.cpp shallow_watch.cpp shared_memory.cpp splitting.cpp twister.cpp)
target_link_libraries(_core PRIVATE xdist_core)
