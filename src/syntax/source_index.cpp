#include "syntax/source_index.h"

#include <algorithm>
#include <ranges>

#include "contract/error.h"
#include "syntax/bounds.h"
#include "syntax/indentation.h"
#include "syntax/nodes.h"
#include "text/strings.h"

namespace epweave {
namespace {

constexpr std::size_t kLongestLineage = 32;

[[noreturn]] void too_large(std::size_t offset, std::string_view what, std::size_t limit) {
  throw SourceError(codes::kLimit, offset,
                    concat(what, " larger than ", limit / limits::kKiB, " KiB"));
}

void check_total(std::size_t offset, std::size_t bytes) {
  if (bytes > limits::kParsedBytes) {
    too_large(offset, "the classes to examine in this file are together", limits::kParsedBytes);
  }
}

Span word_after(std::string_view masked, std::size_t offset) {
  Span word;
  word.begin = std::min(masked.find_first_not_of(' ', offset), masked.size());
  word.end = word.begin;
  while (word.end < masked.size() && is_word_byte(masked[word.end])) ++word.end;
  return word;
}

std::span<const Span> spans_in(const std::vector<Span>& spans, Span range) {
  return {std::ranges::lower_bound(spans, range.begin, {}, &Span::begin),
          std::ranges::lower_bound(spans, range.end, {}, &Span::begin)};
}

const Node* docstring_of(const Node& definition) {
  const Node& body = definition.get("body");
  if (body.children.empty()) return nullptr;
  const Node* first = body.children.front();
  if (!first->is("expression_statement") || first->children.size() != 1) return nullptr;
  const Node& value = unparenthesized(*first->children.front());
  const bool interpolates =
      find_node(value, [](const Node& node) { return node.is("interpolation"); }) != nullptr;
  return value.is({"string", "concatenated_string"}) && !interpolates ? first : nullptr;
}

const Node& node_of(const Definition& definition, const Node& root) {
  const Node* name = node_at(root, definition.name_span, "identifier");
  if (name == nullptr) {
    throw SourceError(codes::kSyntax, definition.name_span.begin,
                      "this definition is not valid Python");
  }
  return *name->parent;
}

void collect_attributes(const FunctionInfo& method, std::vector<AttributeAssignment>& out) {
  walk(method.body(), [&](const Node& node) {
    if (node.is("assignment") && node.find("right") != nullptr) {
      const std::string_view name = own_attribute(node.get("left"), method.receiver);
      if (!name.empty()) out.push_back({name, &node.get("right"), method.name});
    }
    return !node.is("class_definition");
  });
}

}  // namespace

std::string Definition::qualified_name() const {
  return parent == nullptr ? std::string(name) : concat(parent->qualified_name(), '.', name);
}

const FunctionInfo* ClassInfo::method(std::string_view name) const {
  for (const FunctionInfo& candidate : methods | std::views::reverse) {
    if (candidate.name == name) return &candidate;
  }
  return nullptr;
}

SourceIndex::SourceIndex(std::string_view source) : source_(source), lexed_(lex(source)) {
  outline();
}

void SourceIndex::outline() {
  std::vector<Definition*> open;
  const auto close_down_to = [&](std::size_t depth, std::size_t line) {
    while (!open.empty() && lines()[open.back()->header_line].depth >= depth) {
      open.back()->end_line = line;
      open.back()->span.end = lines()[line - 1].whole.end;
      open.pop_back();
    }
  };
  for (std::size_t i = 0; i < lines().size(); ++i) {
    close_down_to(lines()[i].depth, i);
    const char initial = masked()[lines()[i].code.begin];
    if (initial != 'd' && initial != 'c' && initial != 'a') continue;
    Span keyword = word_after(masked(), lines()[i].code.begin);
    if (keyword.of(masked()) == "async") keyword = word_after(masked(), keyword.end);
    if (!is_one_of(keyword.of(masked()), {"def", "class"})) continue;

    Definition& definition = definitions_.emplace_back();
    definition.is_class = keyword.of(masked()) == "class";
    definition.name_span = word_after(masked(), keyword.end);
    definition.name = definition.name_span.of(source_);
    if (definition.name.empty()) {
      throw SourceError(codes::kSyntax, keyword.end, "a name is missing");
    }
    definition.header_line = i;
    std::size_t first = i;
    while (first > 0 && masked()[lines()[first - 1].code.begin] == '@') --first;
    definition.span.begin = lines()[first].whole.begin;
    if (!open.empty()) {
      definition.parent = open.back();
      open.back()->members.push_back(&definition);
    }
    if (definition.is_class) {
      classes_.emplace(definition.name, &definition);
    } else if (open.empty()) {
      module_functions_[definition.name] = &definition;
    }
    open.push_back(&definition);
  }
  close_down_to(0, lines().size());
}

const Definition* SourceIndex::class_named(std::string_view name) const {
  const auto found = classes_.find(name);
  return found == classes_.end() ? nullptr : found->second;
}

const Definition* SourceIndex::module_function_named(std::string_view name) const {
  const auto found = module_functions_.find(name);
  return found == module_functions_.end() ? nullptr : found->second;
}

std::vector<const Definition*> SourceIndex::lineage(const Definition& definition) const {
  std::vector<const Definition*> found{&definition};
  for (std::size_t i = 0; i < found.size(); ++i) {
    const Span bases{found[i]->name_span.end, lines()[found[i]->header_line].code.end};
    for (const Span word : words_in(masked(), bases)) {
      const Definition* base = class_named(word.of(source_));
      if (base != nullptr && masked()[word.begin - 1] != '.' && found.size() < kLongestLineage &&
          std::ranges::find(found, base) == found.end()) {
        found.push_back(base);
      }
    }
  }
  return found;
}

void SourceIndex::check_size(std::span<const Definition* const> definitions) const {
  std::size_t total = 0;
  for (const Definition* definition : definitions) {
    total += definition->span.size();
    if (definition->span.size() > limits::kDefinitionBytes) {
      too_large(definition->name_span.begin, "this definition is", limits::kDefinitionBytes);
    }
    check_total(definition->name_span.begin, total);
  }
}

const Tree& SourceIndex::parse(Span span) const {
  if (span.size() > limits::kDefinitionBytes) {
    too_large(span.begin, "this definition is", limits::kDefinitionBytes);
  }
  parsed_bytes_ += span.size();
  check_total(span.begin, parsed_bytes_);
  const auto from = [&](std::size_t offset) {
    return std::ranges::lower_bound(lines(), offset, {},
                                    [](const LogicalLine& line) { return line.whole.begin; });
  };
  const std::span<const LogicalLine> parsed(from(span.begin), from(span.end));
  for (const LogicalLine& line : parsed) {
    if (line.code.size() > limits::kStatementBytes) {
      too_large(line.code.begin, "this statement is", limits::kStatementBytes);
    }
  }
  return trees_.emplace_back(source_, ParserInput(masked(), parsed));
}

FunctionInfo SourceIndex::describe_function(const Definition& definition, const Tree& tree) const {
  const Node& node = node_of(definition, tree.root());
  FunctionInfo info;
  info.tree = &tree;
  info.name = definition.name;
  info.definition = &definition;
  info.node = &node;
  info.docstring = docstring_of(node);
  for (const Node* sibling : node.parent->children) {
    if (!node.parent->is("decorated_definition")) break;
    if (sibling->is("decorator")) info.decorators.push_back(sibling->children.front());
  }
  using Kind = Parameter::Kind;
  Kind plain = Kind::kPositional;
  for (const Node* parameter : node.get("parameters").children) {
    const Node* name = find_node(*parameter, [](const Node& n) { return n.is("identifier"); });
    if (name != nullptr) {
      Kind kind = is_starred(*parameter) ? Kind::kVarPositional : plain;
      if (name->parent->is("dictionary_splat_pattern")) kind = Kind::kVarKeyword;
      info.parameters.push_back({kind, name, parameter});
    }
    if (parameter->is("keyword_separator") || is_starred(*parameter)) plain = Kind::kKeywordOnly;
  }
  const bool unbound = std::ranges::any_of(info.decorators, [](const Node* decorator) {
    return is_one_of(decorator->text, {"staticmethod", "classmethod"});
  });
  if (!unbound && !info.parameters.empty() && info.parameters.front().kind == Kind::kPositional) {
    info.receiver = info.parameters.front().name->text;
  }
  return info;
}

const ClassInfo& SourceIndex::class_info(const Definition& definition) const {
  if (const auto known = class_infos_.find(&definition); known != class_infos_.end()) {
    return known->second;
  }
  ClassInfo info;
  info.definition = &definition;
  info.tree = &parse(definition.span);
  info.node = &node_of(definition, info.tree->root());
  info.docstring = docstring_of(*info.node);
  if (const Node* bases = info.node->find("superclasses")) {
    info.bases.assign(bases->children.begin(), bases->children.end());
  }
  for (const Definition* member : definition.members) {
    if (member->is_class) continue;
    info.methods.push_back(describe_function(*member, *info.tree));
    collect_attributes(info.methods.back(), info.attributes);
  }
  return class_infos_.emplace(&definition, std::move(info)).first->second;
}

const FunctionInfo& SourceIndex::function_info(const Definition& definition) const {
  if (const auto known = function_infos_.find(&definition); known != function_infos_.end()) {
    return known->second;
  }
  const Tree& tree = parse(definition.span);
  return function_infos_.emplace(&definition, describe_function(definition, tree)).first->second;
}

std::size_t SourceIndex::line_at(std::size_t offset) const {
  const auto after = std::ranges::upper_bound(
      lines(), offset, {}, [](const LogicalLine& line) { return line.whole.begin; });
  return after == lines().begin() ? 0 : static_cast<std::size_t>(after - lines().begin()) - 1;
}

std::string_view SourceIndex::indent_of(const LogicalLine& line) const {
  const Indent indent = measure_indent(source_, line.whole.begin);
  return source_.substr(indent.begin, indent.bytes());
}

std::span<const Span> SourceIndex::comments_in(Span span) const {
  return spans_in(lexed_.comments, span);
}

std::span<const Span> SourceIndex::hidden_code_in(Span span) const {
  return spans_in(lexed_.hidden_code, span);
}

bool SourceIndex::inside_string(std::size_t offset) const {
  const auto string = std::ranges::upper_bound(lexed_.multiline_strings, offset, {}, &Span::end);
  return string != lexed_.multiline_strings.end() && string->begin < offset;
}

Span SourceIndex::with_star(const Node& node) const {
  std::size_t gap = node.span.begin;
  while (gap > 0 && masked()[gap - 1] == ' ') --gap;
  const auto hidden = hidden_code_in({gap, node.span.begin});
  const bool star = !hidden.empty() && source_[hidden.back().begin] == '*';
  return {star ? hidden.back().begin : node.span.begin, node.span.end};
}

bool SourceIndex::is_starred(const Node& node) const { return with_star(node) != node.span; }

}  // namespace epweave
