#include <algorithm>
#include <nlohmann/json.hpp>

#include "contract/error.h"
#include "contract/json.h"
#include "text/strings.h"

namespace epweave {

// Receives nlohmann's events.
class JsonBuilder {
 public:
  JsonBuilder(std::string_view text, const Code& code) : text_(text), code_(code) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > INT64_MAX ? add(static_cast<double>(value)) : add(value);
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(nlohmann::json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(Json::Members()); }
  bool start_array(std::size_t /*size*/) { return open(Json::Array()); }
  bool end_object() { return end_array(); }
  bool end_array() {
    Json done = std::move(open_.back());
    open_.pop_back();
    return add(std::move(done));
  }
  bool key(std::string& name) {
    std::get<Json::Members>(open_.back().data_).emplace_back(std::move(name), Json());
    return true;
  }
  bool parse_error(std::size_t offset, const std::string& /*token*/, const std::exception& error) {
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause.remove_prefix(dash == std::string_view::npos ? cause.find("] ") + 2 : dash + 3);
    offset = std::min(offset - (offset > 0 ? 1 : 0), text_.size());
    throw Error(code_, concat("this is not JSON: ", cause.substr(0, cause.find("; last read"))), {},
                LineTable(text_).locate(offset));
  }

  Json take() { return std::move(root_); }

 private:
  static constexpr std::size_t kDeepest = 100;

  bool open(Json container) {
    if (open_.size() == kDeepest) {
      throw Error(code_, concat("values nest more than ", kDeepest, " deep"));
    }
    open_.push_back(std::move(container));
    return true;
  }

  bool add(Json value) {
    if (open_.empty()) {
      root_ = std::move(value);
    } else if (auto* array = std::get_if<Json::Array>(&open_.back().data_)) {
      array->push_back(std::move(value));
    } else {
      std::get<Json::Members>(open_.back().data_).back().second = std::move(value);
    }
    return true;
  }

  std::string_view text_;
  Code code_;
  std::vector<Json> open_;
  Json root_;
};

namespace {

// Python's json module writes Infinity and NaN, and configs hold them. They become strings.
std::string quote_non_finite(std::string_view text) {
  std::string out;
  bool in_string = false;
  for (std::size_t at = 0; at < text.size(); ++at) {
    if (in_string && text[at] == '\\' && at + 1 < text.size()) {
      out += text[at++];
    } else if (text[at] == '"') {
      in_string = !in_string;
    }
    std::string_view found;
    for (const std::string_view word : {"Infinity", "-Infinity", "NaN"}) {
      if (!in_string && text.substr(at).starts_with(word)) found = word;
    }
    out += found.empty() ? std::string(1, text[at]) : concat('"', found, '"');
    if (!found.empty()) at += found.size() - 1;
  }
  return out;
}

std::string scalar_text(const nlohmann::json& value) {
  return value.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool is_scalar(const Json& value) {
  return value.as<Json::Array>() == nullptr && value.as<Json::Members>() == nullptr;
}

void write(const Json& value, const std::string& indent, std::string& out) {
  const auto write_each = [&](const auto& items, bool one_line, const auto& write_item) {
    const std::string inner = indent + "  ";
    for (const auto& item : items) {
      if (&item != items.data()) out += one_line ? ", " : ",";
      if (!one_line) out += inner;
      write_item(item, inner);
    }
    if (!one_line) out += indent;
  };
  if (const auto* array = value.as<Json::Array>()) {
    out += '[';
    write_each(*array, std::ranges::all_of(*array, is_scalar),
               [&](const Json& item, const std::string& inner) { write(item, inner, out); });
    out += ']';
  } else if (const auto* members = value.as<Json::Members>()) {
    out += '{';
    write_each(*members, members->empty(), [&](const auto& member, const std::string& inner) {
      out += scalar_text(member.first) + ": ";
      write(member.second, inner, out);
    });
    out += '}';
  } else if (const auto* integer = value.as<std::int64_t>()) {
    out += std::to_string(*integer);
  } else if (const auto* text = value.as<std::string>()) {
    out += scalar_text(*text);
  } else if (const auto* real = value.as<double>()) {
    out += scalar_text(*real);
  } else if (const auto* truth = value.as<bool>()) {
    out += *truth ? "true" : "false";
  } else {
    out += "null";
  }
}

}  // namespace

Json Json::parse(std::string_view text, const Code& code) {
  std::string quoted;
  if (text.find("Infinity") != std::string_view::npos ||
      text.find("NaN") != std::string_view::npos) {
    quoted = quote_non_finite(text);
    text = quoted;
  }
  JsonBuilder builder(text, code);
  nlohmann::json::sax_parse(text, &builder);
  return builder.take();
}

std::string Json::dump() const {
  std::string out;
  write(*this, "\n", out);
  return out + '\n';
}

}  // namespace epweave
