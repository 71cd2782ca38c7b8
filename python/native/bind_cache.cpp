#include <nanobind/stl/optional.h>
#include <nanobind/stl/pair.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/vector.h>

#include "common/clock.h"
#include "python/native/text.h"
#include "services/client/cache/value_memory.h"
#include "stoker/cache.h"

namespace stoker::python {
namespace {

using namespace nb::literals;
using cache::Client;
using cache::Lease;
using cache::Outcome;
using Fields = std::vector<std::pair<std::string, std::string>>;

/// A lookup whose value is Python's, so that reading it again copies nothing.
struct PythonLookup {
  explicit PythonLookup(const cache::Lookup& lookup)
      : outcome(lookup.outcome),
        value(lookup.hit() ? nb::object(bytes_from(lookup.value)) : nb::none()),
        cost(to_seconds(lookup.cost)),
        error(lookup.error ? text_from(lookup.error->message) : nb::none()) {}

  Outcome outcome;
  nb::object value;
  double cost;
  nb::object error;
};

/// Runs a cache call that returns no `Result`, in the same way as `blocking`.
template <class Call>
auto wait_for_cache(const Call& call) {
  return blocking([&] { return Result<decltype(call())>(call()); });
}

std::chrono::milliseconds milliseconds_of(double seconds, const char* name) {
  if (!(seconds >= 0)) {
    raise(fail(Code::kInvalidArgument, "{} must be a number of seconds, not {}", name, seconds));
  }
  return std::chrono::duration_cast<std::chrono::milliseconds>(from_seconds(seconds));
}

cache::Key key_of(std::string name, Fields fields) {
  cache::Key key{std::move(name)};
  key.fields.reserve(fields.size());
  for (auto& [field, value] : fields) {
    key.fields.push_back({std::move(field), std::move(value)});
  }
  return key;
}

cache::PutMode mode_of(bool replace) {
  return replace ? cache::PutMode::kReplace : cache::PutMode::kKeepFirst;
}

nb::bytes winner_of(const cache::Stored& stored, const nb::bytes& offered) {
  return stored.winner ? bytes_from(*stored.winner) : offered;
}

void open_client(Client* self, std::string space, double timeout) {
  new (self) Client(
      unwrap(Client::open(default_stack(), {.space = std::move(space),
                                            .timeout = milliseconds_of(timeout, "timeout")})));
}

PythonLookup get(Client& client, std::string name, Fields fields) {
  const cache::Key key = key_of(std::move(name), std::move(fields));
  cache::Lookup lookup = wait_for_cache([&] { return client.get(key); });
  PythonLookup result(lookup);
  cache::reuse_value_memory(std::move(lookup.value));
  return result;
}

std::vector<PythonLookup> get_many(Client& client, std::vector<std::string> names) {
  std::vector<cache::Key> keys;
  keys.reserve(names.size());
  for (std::string& name : names) {
    keys.push_back({std::move(name)});
  }
  const auto lookups = wait_for_cache([&] { return client.get(keys); });
  return std::vector<PythonLookup>(lookups.begin(), lookups.end());
}

nb::tuple get_or_lease(Client& client, std::string name, Fields fields, double max_wait) {
  const cache::Key key = key_of(std::move(name), std::move(fields));
  const auto wait = milliseconds_of(max_wait, "max_wait");
  cache::Claim claim = wait_for_cache([&] { return client.get_or_lease(key, wait); });
  return nb::make_tuple(PythonLookup(claim.lookup),
                        claim.lease ? nb::cast(std::move(claim.lease)) : nb::none());
}

nb::bytes put(Client& client, std::string name, const nb::bytes& value, Fields fields, bool replace,
              double cost) {
  const cache::Item item{key_of(std::move(name), std::move(fields)), view_of(value),
                         mode_of(replace), milliseconds_of(cost, "cost")};
  return winner_of(blocking([&] { return client.put(item); }), value);
}

nb::list put_many(Client& client, const std::vector<std::pair<std::string, nb::bytes>>& pairs,
                  bool replace) {
  std::vector<cache::Item> items;
  items.reserve(pairs.size());
  for (const auto& [name, value] : pairs) {
    items.push_back({{name}, view_of(value), mode_of(replace)});
  }
  const auto stored = blocking([&] { return client.put(items); });
  nb::list winners;
  for (std::size_t i = 0; i < pairs.size(); ++i) {
    winners.append(winner_of(stored[i], pairs[i].second));
  }
  return winners;
}

nb::dict counters(const Client& client) {
  const cache::Counters counts = client.counters();
  nb::dict out;
  out["hits"] = counts.hits;
  out["misses"] = counts.misses;
  out["errors"] = counts.errors;
  out["timeouts"] = counts.timeouts;
  return out;
}

}  // namespace

void bind_cache(nb::module_& parent) {
  const nb::module_ module = parent.def_submodule("cache");

  nb::enum_<Outcome>(module, "Outcome")
      .value("HIT", Outcome::kHit)
      .value("MISS", Outcome::kMiss)
      .value("ERROR", Outcome::kError)
      .value("TIMEOUT", Outcome::kTimeout);

  nb::class_<PythonLookup>(module, "Lookup")
      .def_ro("outcome", &PythonLookup::outcome, nb::rv_policy::copy)
      .def_ro("value", &PythonLookup::value)
      .def_ro("cost", &PythonLookup::cost)
      .def_ro("error", &PythonLookup::error);

  nb::class_<Lease>(module, "Lease")
      .def("release", &Lease::release)
      .def("__enter__", [](nb::handle self) { return nb::borrow(self); })
      .def("__exit__", [](Lease& lease, const nb::args&) { lease.release(); });

  nb::class_<Client>(module, "Client")
      .def("__init__", &open_client, nb::kw_only(), "namespace"_a = "", "timeout"_a = 2.0)
      .def("get", &get, "key"_a, nb::kw_only(), "fields"_a = nb::tuple())
      .def("get_many", &get_many, "keys"_a)
      .def("get_or_lease", &get_or_lease, "key"_a, nb::kw_only(), "fields"_a = nb::tuple(),
           "max_wait"_a = 600.0)
      .def("put", &put, "key"_a, "value"_a, nb::kw_only(), "fields"_a = nb::tuple(),
           "replace"_a = false, "cost"_a = 0.0)
      .def("put_many", &put_many, "items"_a, nb::kw_only(), "replace"_a = false)
      .def("counters", &counters);
}

}  // namespace stoker::python
