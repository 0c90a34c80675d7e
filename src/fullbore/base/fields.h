#pragma once

#include <algorithm>
#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "fullbore/base/json.h"

namespace fullbore {

// The words that a setting accepts, and what they stand for.
template <class Value>
using Choices = std::vector<std::pair<std::string_view, Value>>;

template <class Value>
std::string_view name_of(const Value& value, const Choices<Value>& choices) {
  return std::ranges::find(choices, value, &Choices<Value>::value_type::second)->first;
}

// Typed access to a JSON object that a user wrote. A null counts as absent, and a wrong type or value is a
// UserError that names the field.
class Fields {
 public:
  // How messages name a field: "config.json: hidden_size", "--batch-size".
  using Namer = std::function<std::string(const std::string& key)>;

  Fields(Json object, Namer namer) : object_(std::move(object)), namer_(std::move(namer)) {}

  const Json& json() const { return object_; }
  bool has(const std::string& key) const { return object_.contains(key) && !object_[key].is_null(); }

  std::optional<bool> flag(const std::string& key) const;
  std::optional<std::string> text(const std::string& key) const;
  std::optional<int64_t> integer(const std::string& key, int64_t least, int64_t most = INT32_MAX) const;
  std::optional<double> number(const std::string& key, double least = 0) const;
  std::optional<double> positive(const std::string& key) const;
  // At least 0 and below 1.
  std::optional<double> fraction(const std::string& key) const;

  // Empty if absent.
  Fields object(const std::string& key) const;
  // Calls read(fields, key) so that it reads each element in turn.
  void each(const std::string& key, const std::function<void(const Fields&, const std::string&)>& read) const;

  template <class Value>
  std::optional<Value> choice(const std::string& key, const Choices<Value>& choices) const {
    const std::optional<std::string> given = text(key);
    if (!given) return std::nullopt;
    std::vector<std::string_view> names;
    for (const auto& [name, value] : choices) {
      if (name == *given) return value;
      names.push_back(name);
    }
    refuse_choice(key, names);
  }

  template <class Value>
  Value required(const std::string& key, std::optional<Value> value) const {
    if (!value) refuse_absence(key);
    return *std::move(value);
  }

  // Throws "<field> is <value>, but <reason>".
  [[noreturn]] void refuse(const std::string& key, std::string_view reason) const;

 private:
  [[noreturn]] void refuse_choice(const std::string& key, const std::vector<std::string_view>& names) const;
  [[noreturn]] void refuse_absence(const std::string& key) const;

  Json object_;
  Namer namer_;
};

}  // namespace fullbore
