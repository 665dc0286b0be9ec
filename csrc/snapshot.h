// Checks in a few microseconds that some Python objects' attributes and dicts' items are unchanged.
#pragma once

#include <pybind11/pybind11.h>

#include <vector>

// It owns none of what it watches, so it keeps no weight alive. That is safe because each watched
// object was found in an earlier one, and is looked at only once that has proved unchanged.
class Snapshot {
 public:
  // `watched` begins with the root. Each later object, and each of `wanted`, must be a value in an
  // earlier watched object. Otherwise the snapshot always counts as changed.
  Snapshot(const pybind11::list& watched, const pybind11::list& wanted);

  // Returns the wanted objects, or None if anything has changed.
  pybind11::object get(pybind11::handle root) const;

  // From now on it counts as changed.
  void spoil(pybind11::handle) { places_.clear(); }

 private:
  struct Place {
    PyObject *object, *dict;  // A dict is both.
    pybind11::object type;
    Py_ssize_t size;
    mutable uint64_t version;  // Of the dict, when its items were last found unchanged.
  };
  struct Item {
    PyObject *key, *value;
  };

  std::vector<Place> places_;
  std::vector<Item> items_;  // Those of each place in turn.
  std::vector<PyObject*> wanted_;
};
