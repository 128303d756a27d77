find_package(xeus-python REQUIRED)
find_package(xeus-zmq REQUIRED)

add_executable(xdistributed main.cpp capturing_server.cpp conforming_server.cpp interpreter.cpp rank_server.cpp shell_runner.cpp)
target_link_libraries(xdistributed PRIVATE xdist_core xeus-python xeus-zmq pybind11::embed)
target_compile_definitions(xdistributed PRIVATE XDIST_PYTHON="${Python_EXECUTABLE}")
install(TARGETS xdistributed)

set(spec "${PROJECT_SOURCE_DIR}/share/jupyter/kernels/xdistributed")
set(installed_spec "${CMAKE_INSTALL_DATADIR}/jupyter/kernels/xdistributed")
configure_file("${spec}/kernel.json.in" kernel.json @ONLY)
install(FILES "${CMAKE_CURRENT_BINARY_DIR}/kernel.json" DESTINATION "${installed_spec}")
install(DIRECTORY "${spec}/" DESTINATION "${installed_spec}" FILES_MATCHING PATTERN "logo-*")
