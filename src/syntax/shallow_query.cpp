#include <algorithm>
#include <optional>
#include <span>
#include <string>

#include "syntax/parse.h"
#include "syntax/query.h"
#include "text/strings.h"

namespace epweave {
namespace {

struct QueryStep {
  std::string field;
  std::string type;  // Empty for any.
  std::string capture;

  [[nodiscard]] bool fits(const Node& node) const { return type.empty() || node.is(type); }
};

// A supertype such as `expression` is a name that no node bears.
bool is_node_type(const std::string& name) {
  const TSSymbol symbol = ts_language_symbol_for_name(
      python_grammar(), name.data(), static_cast<std::uint32_t>(name.size()), /*is_named=*/true);
  return symbol != 0 && symbol < ts_language_symbol_count(python_grammar()) &&
         ts_language_symbol_type(python_grammar(), symbol) == TSSymbolTypeRegular;
}

class StepReader {
 public:
  explicit StepReader(std::string_view text) : rest_(text) {}

  // The node, and then its fields.
  std::optional<std::vector<QueryStep>> run() {
    std::vector<QueryStep> steps(1);
    if (!opens(steps.front()) || steps.front().type.empty()) return std::nullopt;
    while (!closes(steps.front())) {
      QueryStep& step = steps.emplace_back();
      step.field = word();
      if (step.field.empty() || !takes(':') || !opens(step) || !closes(step)) return std::nullopt;
    }
    skip_space();
    return rest_.empty() ? std::optional(steps) : std::nullopt;
  }

 private:
  void skip_space() {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
  }

  bool takes(char token) {
    skip_space();
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(1);
    return true;
  }

  std::string word() {
    skip_space();
    std::string found(rest_.begin(), std::ranges::find_if_not(rest_, is_word_byte));
    rest_.remove_prefix(found.size());
    return found;
  }

  bool opens(QueryStep& step) {
    if (!takes('(')) return false;
    const std::string type = word();
    if (type != "_") step.type = type;
    return type == "_" || is_node_type(type);
  }

  bool closes(QueryStep& step) {
    if (!takes(')')) return false;
    if (takes('@')) step.capture = word();
    return true;
  }

  std::string_view rest_;
};

class ShallowQuery final : public Query {
 public:
  explicit ShallowQuery(std::vector<QueryStep> steps) : steps_(std::move(steps)) {}

  [[nodiscard]] std::vector<QueryMatch> matches(const Tree& tree, Span skipped) const override {
    std::vector<QueryMatch> found;
    walk(tree.root(), [&](const Node& node) {
      if (skipped.contains(node.span)) return false;
      if (steps_.front().fits(node)) extend({}, 0, node, node.children, found);
      return true;
    });
    return found;
  }

 private:
  // `node` has met this step. The remaining ones must be met by `later` nodes, in order.
  void extend(QueryMatch match, std::size_t step, const Node& node,
              std::span<const Node* const> later, std::vector<QueryMatch>& found) const {
    if (!steps_[step].capture.empty()) match.captures.emplace_back(steps_[step].capture, &node);
    if (++step == steps_.size()) {
      found.push_back(std::move(match));
      return;
    }
    for (std::size_t i = 0; i < later.size(); ++i) {
      if (later[i]->field == steps_[step].field && steps_[step].fits(*later[i])) {
        extend(match, step, *later[i], later.subspan(i + 1), found);
      }
    }
  }

  std::vector<QueryStep> steps_;
};

}  // namespace

std::unique_ptr<Query> shallow_query(std::string_view text) {
  auto steps = StepReader(text).run();
  return steps ? std::make_unique<ShallowQuery>(std::move(*steps)) : nullptr;
}

}  // namespace epweave
