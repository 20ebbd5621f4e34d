#include "rewrite/installs.h"

#include <optional>

#include "rewrite/source_format.h"
#include "syntax/nodes.h"
#include "syntax/normal_form.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::string_view kBinder = "MethodType";

// Only a line that starts with its target can be parsed alone and have lines put before it.
bool starts_with_target(std::string_view code) {
  const std::string_view target = code.substr(0, code.find('='));
  return target.find("forward") != std::string_view::npos && target.size() < code.size() &&
         target.find_first_of(":;") == std::string_view::npos && !code.ends_with(':');
}

std::optional<Install> install_on(const SourceIndex& index, const LogicalLine& line) {
  const Node& root = index.parse(line.whole).root();
  const Node& statement = *root.children.front();
  if (root.children.size() != 1 || !statement.is("expression_statement") || statement.shape != "$")
    return std::nullopt;
  const Node& assignment = *statement.children.front();
  if (!assignment.is("assignment") || assignment.shape != "$=$") return std::nullopt;
  const Node& target = assignment.get("left");
  const Node& value = unparenthesized(assignment.get("right"));
  if (!target.is("attribute") || !value.is("call") || called_name(value) != kBinder)
    return std::nullopt;
  const auto arguments = arguments_of(value);
  const Node& object = target.get("object");
  // The object's expression will be evaluated twice as often, so it must do nothing.
  const bool plain = find_node(object, [](const Node& node) {
                       return node.is({"call", "named_expression"});
                     }) == nullptr;
  if (arguments.size() != 2 || !arguments[0]->is("identifier") || !plain ||
      normal_form(index, *arguments[1]) != normal_form(index, object) ||
      !is_one_of(target.get("attribute").text, {"forward", format::kBoundOriginal})) {
    return std::nullopt;
  }
  return Install{&line, &target.get("attribute"), arguments[0], &object};
}

}  // namespace

std::vector<Install> find_installs(const SourceIndex& index) {
  std::vector<Install> installs;
  const std::string_view masked = index.masked();
  for (std::size_t at = masked.find(kBinder); at != std::string_view::npos;) {
    const LogicalLine& line = index.lines()[index.line_at(at)];
    if (starts_with_target(line.code.of(masked))) {
      if (const auto install = install_on(index, line)) installs.push_back(*install);
    }
    at = masked.find(kBinder, line.whole.end);
  }
  return installs;
}

}  // namespace epweave
