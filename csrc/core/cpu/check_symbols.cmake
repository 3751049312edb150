# Fails if an instruction set's OBJECTS define code that the linker could share with another set's, or that runs when
# the library loads. Either would crash processors that lack the set, and no test on a newer one would notice.
execute_process(COMMAND "${NM}" ${OBJECTS} OUTPUT_VARIABLE listing COMMAND_ERROR_IS_FATAL ANY)
string(LENGTH "${SET}" length)
string(REGEX MATCHALL " ([TW] [^\n]+|t _+GLOBAL__sub_I[^\n]+)" symbols "${listing}")
list(FILTER symbols EXCLUDE REGEX "7fastdet${length}${SET}|__clang_call_terminate")
if(symbols)
  list(JOIN symbols "\n" symbols)
  message(FATAL_ERROR "These symbols leak out of the ${SET} kernels:\n${symbols}")
endif()
