#include "snapshot.h"

#include <unordered_set>

namespace py = pybind11;

// The object keeps its `__dict__` alive.
static PyObject* dict_of(PyObject* object) {
  if (PyDict_Check(object)) return object;
  PyObject* const dict = PyObject_GenericGetDict(object, nullptr);
  if (!dict) throw py::error_already_set();
  Py_DECREF(dict);
  return dict;
}

// Before Python 3.13, each change of a dict gives it a new number. 0 means that none is known.
static uint64_t version_of([[maybe_unused]] PyObject* dict) {
#if PY_VERSION_HEX < 0x030d0000
#pragma GCC diagnostic push
#pragma GCC diagnostic ignored "-Wdeprecated-declarations"
  return reinterpret_cast<PyDictObject*>(dict)->ma_version_tag;
#pragma GCC diagnostic pop
#else
  return 0;
#endif
}

Snapshot::Snapshot(const py::list& watched, const py::list& wanted) {
  std::unordered_set<PyObject*> held;
  bool is_all_held = true;
  for (const py::handle each : watched) {
    is_all_held &= places_.empty() || held.contains(each.ptr());
    PyObject* const dict = dict_of(each.ptr());
    places_.push_back({each.ptr(), dict, py::type::of(each), PyDict_GET_SIZE(dict), 0});
    Item item;
    for (Py_ssize_t at = 0; PyDict_Next(dict, &at, &item.key, &item.value);) {
      items_.push_back(item), held.insert(item.value);
    }
  }
  for (const py::handle each : wanted) {
    is_all_held &= held.contains(each.ptr());
    wanted_.push_back(each.ptr());
  }
  if (!is_all_held) places_.clear();
}

py::object Snapshot::get(py::handle root) const {
  if (places_.empty() || places_[0].object != root.ptr()) return py::none();
  // Reading the weights has pushed all of this out of the caches. A prefetch cannot fault.
  for (const Place& place : places_) {
    __builtin_prefetch(place.object);
    __builtin_prefetch(&reinterpret_cast<PyDictObject*>(place.dict)->ma_used);
  }
  const Item* known = items_.data();
  for (const Place& place : places_) {
    if (reinterpret_cast<PyObject*>(Py_TYPE(place.object)) != place.type.ptr() ||
        dict_of(place.object) != place.dict || PyDict_GET_SIZE(place.dict) != place.size) {
      return py::none();
    }
    const Item* const end = known + place.size;
    if (place.version && place.version == version_of(place.dict)) known = end;
    for (Py_ssize_t at = 0; known < end; ++known) {
      Item item;
      PyDict_Next(place.dict, &at, &item.key, &item.value);
      if (item.key != known->key || item.value != known->value) return py::none();
    }
    place.version = version_of(place.dict);
  }
  py::list found(wanted_.size());
  for (size_t i = 0; i < wanted_.size(); ++i)
    PyList_SET_ITEM(found.ptr(), i, Py_NewRef(wanted_[i]));
  return found;
}
