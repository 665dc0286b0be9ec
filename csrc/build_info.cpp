// How the library was built. This module does not link torch, so it loads under any version of it
// and can explain why the ops would not. It also has the helpers that need no torch.
#include <pybind11/pybind11.h>

#include "snapshot.h"
#include "symbols.h"

PYBIND11_MODULE(_build, module) {
  module.attr("torch_version") = BUILD_TORCH;
  module.attr("compiler") = BUILD_COMPILER;
  module.attr("instruction_sets") = pybind11::str(BUILD_ISAS).attr("split")();
  module.def("hide_standard_templates", hide_standard_templates);
  pybind11::class_<Snapshot>(module, "Snapshot")
      .def(pybind11::init<pybind11::list, pybind11::list>())
      .def("get", &Snapshot::get)
      .def("spoil", &Snapshot::spoil);
}
