// fastdet._native: facts about the build, and the choice of instruction set. It does not link to torch.
#include <dlfcn.h>
#include <pybind11/pybind11.h>

#include <string>

#include "core/cpu/instruction_sets.h"

namespace py = pybind11;

namespace fastdet {
namespace {

py::list instruction_sets() {
  py::list names;
  for (const InstructionSet set : supported_instruction_sets()) names.append(name_of(set));
  return names;
}

std::string listed_sets() { return py::str(", ").attr("join")(instruction_sets()).cast<std::string>(); }

py::dict build_facts() {
  return py::dict(py::arg("compiler") = FASTDET_COMPILER, py::arg("instruction sets") = listed_sets());
}

void tell_kernels(InstructionSet set) {
  py::module_::import("torch");  // the kernels' library finds torch's only once they are loaded
  const py::object here = py::module_::import("fastdet._native").attr("__file__");
  const std::string path = py::module_::import("os").attr("fsencode")(here).cast<std::string>();
  void* library = dlopen((path.substr(0, path.rfind('/')) + "/libfastdet_cpu.so").c_str(), RTLD_NOW);
  void* function = library ? dlsym(library, "fastdet_use_instruction_set") : nullptr;
  if (!function) throw std::runtime_error(std::string("the CPU kernels do not load: ") + dlerror());
  reinterpret_cast<void (*)(InstructionSet)>(function)(set);
}

void use_instruction_set(const std::string& name) {
  for (const InstructionSet set : supported_instruction_sets()) {
    if (name == name_of(set)) return tell_kernels(set);
  }
  throw py::value_error("the instruction set must be one of " + listed_sets() + " on this machine, got '" + name + "'");
}

}  // namespace
}  // namespace fastdet

PYBIND11_MODULE(_native, module) {
  module.def("build_facts", fastdet::build_facts);
  module.def("instruction_sets", fastdet::instruction_sets);
  module.def("use_instruction_set", fastdet::use_instruction_set, py::arg("name"));
}
