#include "contract/json.h"

#include <algorithm>
#include <nlohmann/json.hpp>
#include <unordered_map>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

// Receives nlohmann's events. Its own builder has no limits, and is quadratic in an ordered
// object's keys, of which a checkpoint's index has 100,000.
class JsonBuilder {
 public:
  JsonBuilder(std::string_view text, const Code& code) : text_(text), code_(code) {}

  bool null() { return add({}); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(std::int64_t value) { return add(value); }
  bool number_unsigned(std::uint64_t value) {
    return value > INT64_MAX ? add(static_cast<double>(value))
                             : add(static_cast<std::int64_t>(value));
  }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  static bool binary(Json::binary_t& /*value*/) { return false; }
  bool start_object(std::size_t /*size*/) { return open(); }
  bool start_array(std::size_t /*size*/) { return open(); }
  bool key(std::string& name) {
    ++count_;
    open_.back().keys.push_back(std::move(name));
    return true;
  }
  bool end_array() { return add(std::move(close().values)); }
  bool end_object() {
    Open done = close();
    Json::object_t members;
    members.reserve(done.keys.size());
    std::unordered_map<std::string_view, Json*> places;
    for (std::size_t i = 0; i < done.keys.size(); ++i) {
      Json*& place = places[done.keys[i]];
      if (place == nullptr) place = &members.emplace_back(done.keys[i], nullptr).second;
      *place = std::move(done.values[i]);
    }
    return add(std::move(members));
  }
  bool parse_error(std::size_t offset, const std::string& /*token*/, const std::exception& error) {
    std::string_view cause = error.what();
    const std::size_t dash = cause.find(" - ");
    cause.remove_prefix(dash == std::string_view::npos ? cause.find("] ") + 2 : dash + 3);
    cause = cause.substr(0, std::min(cause.find("; last read"), kLongestCause));
    offset = std::min(offset - (offset > 0 ? 1 : 0), text_.size());
    throw Error(code_, concat("this is not JSON: ", cause), LineTable(text_).locate(offset));
  }

  Json take() { return std::move(open_.back().values.back()); }

 private:
  static constexpr std::size_t kDeepest = 100;
  static constexpr std::size_t kLongestCause = 200;

  struct Open {
    std::vector<std::string> keys;
    Json::array_t values;
  };

  bool open() {
    if (open_.size() > kDeepest) {
      throw Error(code_, concat("values nest more than ", kDeepest, " deep"));
    }
    open_.emplace_back();
    return true;
  }

  Open close() {
    Open done = std::move(open_.back());
    open_.pop_back();
    return done;
  }

  bool add(Json value) {
    if (++count_ > kMostJsonValues) {
      throw Error(code_, concat("there are more than ", kMostJsonValues, " keys and values"));
    }
    open_.back().values.push_back(std::move(value));
    return true;
  }

  std::string_view text_;
  Code code_;
  std::vector<Open> open_ = std::vector<Open>(1);  // The first receives the document.
  std::size_t count_ = 0;
};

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
      if (!in_string && text[at] == word[0] && text.substr(at).starts_with(word)) found = word;
    }
    if (found.empty()) {
      out += text[at];
    } else {
      out += concat('"', found, '"');
      at += found.size() - 1;
    }
  }
  return out;
}

std::string compact(const Json& value) {
  return value.dump(-1, ' ', false, Json::error_handler_t::replace);
}

void write_indented(const Json& value, const std::string& indent, std::string& out) {
  if (value.is_primitive() || value.empty()) {
    out += compact(value);
    return;
  }
  const bool one_line =
      value.is_array() && std::all_of(value.begin(), value.end(), std::mem_fn(&Json::is_primitive));
  const std::string inner = indent + "  ";
  out += value.is_array() ? '[' : '{';
  for (auto item = value.begin(); item != value.end(); ++item) {
    if (item != value.begin()) out += one_line ? ", " : ",";
    if (!one_line) out += inner;
    if (value.is_object()) out += compact(item.key()) + ": ";
    write_indented(*item, inner, out);
  }
  if (!one_line) out += indent;
  out += value.is_array() ? ']' : '}';
}

// ".key[3]", if `part` lies in `value`. Only a complaint needs it, so no field carries its name.
std::optional<std::string> path_to(const Json* part, const Json& value) {
  if (part == &value) return "";
  if (value.is_primitive()) return std::nullopt;
  for (auto item = value.begin(); item != value.end(); ++item) {
    const auto rest = path_to(part, *item);
    if (!rest) continue;
    return value.is_object() ? concat('.', item.key(), *rest)
                             : concat('[', item - value.begin(), ']', *rest);
  }
  return std::nullopt;
}

const Json* member_of(const Json& value, std::string_view key) {
  const auto found = value.find(std::string(key));
  return found == value.end() ? nullptr : &*found;
}

}  // namespace

JsonField parse_json(std::string_view text, const Code& code) {
  std::string quoted;
  if (text.find("Infinity") != std::string_view::npos ||
      text.find("NaN") != std::string_view::npos) {
    quoted = quote_non_finite(text);
    text = quoted;
  }
  JsonBuilder builder(text, code);
  Json::sax_parse(text, &builder);
  const auto root = std::make_shared<const Json>(builder.take());
  return {root, *root, code};
}

std::string dump_json(const Json& document) {
  std::string out;
  write_indented(document, "\n", out);
  return out + '\n';
}

void JsonField::reject(std::string_view complaint) const {
  std::string name = path_to(value_, *root_).value_or("");
  if (name.starts_with('.')) name.erase(0, 1);
  throw Error(*code_, name.empty() ? concat("the document ", complaint)
                                   : concat('`', name, "` ", complaint));
}

void JsonField::expect_format(std::string_view kind, std::int64_t newest) const {
  if (const std::string found = (*this)["kind"].string(); found != kind) {
    reject(concat("is of kind `", found, "`, not `", kind, '`'));
  }
  if (const std::int64_t format = (*this)["format"].integer(1); format > newest) {
    throw Error(codes::kNewerFile,
                concat("this file has format ", format, ", and this epweave reads ", newest));
  }
}

bool JsonField::is_null() const { return value_->is_null(); }
bool JsonField::is_list() const { return value_->is_array(); }
bool JsonField::is_object() const { return value_->is_object(); }

JsonField::Scalar JsonField::scalar() const {
  if (value_->is_boolean()) return value_->get<bool>();
  if (value_->is_number_integer()) return value_->get<std::int64_t>();
  if (value_->is_number_float()) return value_->get<double>();
  if (value_->is_string()) return std::string_view(string());
  return {};
}

std::optional<JsonField> JsonField::find(std::string_view key) const {
  const Json* found = member_of(*value_, key);
  if (found == nullptr || found->is_null()) return std::nullopt;
  return JsonField(root_, *found, *code_);
}

JsonField JsonField::operator[](std::string_view key) const {
  if (!is_object()) reject("must be an object");
  const Json* found = member_of(*value_, key);
  if (found == nullptr) reject(concat("has no `", key, '`'));
  return {root_, *found, *code_};
}

std::vector<JsonField> JsonField::items() const {
  if (!is_list()) reject("must be a list");
  std::vector<JsonField> fields;
  fields.reserve(value_->size());
  for (const Json& item : *value_) fields.push_back({root_, item, *code_});
  return fields;
}

std::vector<std::pair<std::string, JsonField>> JsonField::members() const {
  if (!is_object()) reject("must be an object");
  std::vector<std::pair<std::string, JsonField>> fields;
  fields.reserve(value_->size());
  for (const auto& [key, value] : value_->get_ref<const Json::object_t&>()) {
    fields.emplace_back(key, JsonField(root_, value, *code_));
  }
  return fields;
}

std::int64_t JsonField::integer(std::int64_t least, std::int64_t most) const {
  if (!value_->is_number_integer()) reject("must be a whole number");
  const auto value = value_->get<std::int64_t>();
  if (value < least) reject(concat("must be at least ", least, ", not ", value));
  if (value > most) reject(concat("must be at most ", most, ", not ", value));
  return value;
}

double JsonField::number() const {
  if (!value_->is_number()) reject("must be a number");
  return value_->get<double>();
}

bool JsonField::boolean() const {
  if (!value_->is_boolean()) reject("must be true or false");
  return value_->get<bool>();
}

const std::string& JsonField::string() const {
  if (!value_->is_string()) reject("must be a string");
  return value_->get_ref<const std::string&>();
}

std::vector<std::string> JsonField::strings() const {
  std::vector<std::string> values;
  for (const JsonField& item : items()) values.push_back(item.string());
  return values;
}

}  // namespace epweave
