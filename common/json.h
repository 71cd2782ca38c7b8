#pragma once

#include <concepts>
#include <nlohmann/json.hpp>
#include <utility>

/// Has the JSON library refuse to read a number as an integer type that cannot hold it. By itself
/// it casts, which wraps a whole number and is undefined for some others. Every source must
/// therefore take the library from this header.
template <std::integral Integer>
  requires(!std::same_as<Integer, bool> && !std::same_as<Integer, char>)
struct nlohmann::adl_serializer<Integer> {
  template <class Json>
  static void to_json(Json& json, Integer value) {
    nlohmann::to_json(json, value);
  }

  template <class Json>
  static void from_json(const Json& json, Integer& value) {
    constexpr int kOverflow = 406;  // This is the library's own number for the error.
    const auto take = [&](const auto* number) {
      if (number == nullptr || !std::in_range<Integer>(*number)) {
        throw Json::out_of_range::create(kOverflow, "expected a whole number in range", &json);
      }
      value = static_cast<Integer>(*number);
    };
    if (json.is_number_unsigned()) {
      take(json.template get_ptr<const uint64_t*>());
    } else {
      take(json.template get_ptr<const int64_t*>());
    }
  }
};
