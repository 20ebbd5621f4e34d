#include "rewrite/branch.h"

#include <algorithm>
#include <map>
#include <set>

#include "rewrite/source_format.h"
#include "rewrite/statement_printer.h"
#include "rewrite/wrapper.h"
#include "syntax/nodes.h"
#include "text/lines.h"
#include "text/strings.h"

namespace epweave {
namespace {

std::string tuple_text(const std::vector<std::string>& items) {
  return concat('(', join(items, ", "), items.size() == 1 ? ",)" : ")");
}

std::string value_or_tuple(const std::vector<std::string>& items) {
  return items.size() == 1 ? items.front() : tuple_text(items);
}

// Hands out names that the method does not use.
class Names {
 public:
  explicit Names(const Node& function) {
    walk(function, [&](const Node& node) {
      if (is_variable(node)) taken_.emplace(node.text);
      return true;
    });
  }

  std::string fresh(const std::string& wanted) {
    std::string name = wanted;
    for (int attempt = 1; !taken_.insert(name).second; ++attempt) {
      const bool unused = wanted.starts_with('_');
      name = concat(unused ? "_ep" : "ep_", wanted, attempt > 1 ? std::to_string(attempt) : "");
    }
    return name;
  }

 private:
  std::set<std::string> taken_;
};

// The generated spelling of one member call.
struct CallText {
  std::string calls;   // The variable that collects the calls.
  std::string packed;  // What is kept, or empty.
  std::string target;  // What it is unpacked into.
};

class BranchPrinter : public StatementPrinter {
 public:
  BranchPrinter(const SourceIndex& index, const FunctionInfo& method,
                const MethodContract& contract, const Layout& layout)
      : StatementPrinter(index, layout.unit, layout.newline),
        method_(method),
        contract_(contract),
        layout_(layout),
        names_(*method.node),
        output_name_(names_.fresh("expert_output")),
        unused_name_(names_.fresh("_")) {
    for (const std::string& set : contract.joined_sets) {
      const bool only = contract.joined_sets.size() == 1 || set.empty();
      calls_[set] =
          names_.fresh(only ? "calls" : concat(set.substr(set.find_first_not_of('_')), "_calls"));
    }
    for (const Region& region : contract.regions) {
      std::visit([&](const auto& site) { prepare(region, site); }, region.site);
    }
  }

  void run(const std::string& indent) {
    for (const std::string& set : contract_.joined_sets) {
      line(indent, concat(calls_[set], " = ", boundary(), ".begin(", experts(set), ')'));
    }
    for (const Node* statement : method_.body().children) {
      if (statement != method_.docstring) print(*statement, indent);
    }
    if (!always_exits(method_.body())) line(indent, concat("return ", finished("None")));
  }

 private:
  [[nodiscard]] std::string boundary() const {
    return concat(method_.receiver, '.', format::kBoundary);
  }
  [[nodiscard]] std::string experts(const std::string& set) const {
    return concat(method_.receiver, set.empty() ? "" : ".", set);
  }
  [[nodiscard]] std::string finished(std::string value) const {
    for (const std::string& set : contract_.joined_sets) {
      value = concat(calls_.at(set), ".finish(", value, ')');
    }
    return value;
  }
  void substitute_text(Span span, std::string text) {
    substitute(span, [text = std::move(text)](const std::string&) { return text; });
  }

  void prepare(const Region& region, const StackedCall& site) {
    substitute_text(site.callee, boundary() + ".call");
    // The experts go right before the first argument, which may be on a later line.
    const std::string_view source = index().source();
    Span opening{site.arguments.begin, site.arguments.begin + 1};
    while (true) {
      opening.end = source.find_first_not_of(" \t\f\r\n\\", opening.end);
      if (source[opening.end] != '#') break;
      opening.end = line_end(source, opening.end);
    }
    substitute(opening, [this, opening, set = experts(region.experts)](const std::string& indent) {
      // Including the argument's first byte keeps its line from counting as blank.
      std::string text = reindented({opening.begin, opening.end + 1}, indent);
      text.pop_back();
      const std::size_t last_line = line_begin(text, text.size());
      if (last_line == 0) return concat(text, set, ", ");
      return concat(text, set, ',', newline_near(text, last_line), text.substr(last_line));
    });
  }

  void prepare(const Region& region, const SplitLoop& site) {
    loops_.emplace_back(&site, spell(region, site.call));
  }

  void prepare(const Region& region, const SplitComprehension& site) {
    substitute({site.element.begin, site.clauses.end},
               [this, &site, text = spell(region, site.call)](const std::string& indent) {
                 return concat(render(site.element, indent), " for ", output_name_, ", ",
                               text.target, " in ", text.calls, ".map((",
                               render(site.call.expert, indent), ", ",
                               render(site.call.rows, indent), ", ",
                               text.packed.empty() ? "None" : text.packed, ") ",
                               render(site.clauses, indent), ')');
               });
  }

  void prepare(const Region& /*region*/, const WholeMethod& /*site*/) {}

  CallText spell(const Region& region, const MemberCall& call) {
    CallText text{calls_.at(region.experts), {}, {}};
    substitute_text(call.call, output_name_);
    std::vector<std::string> packed;
    std::vector<std::string> unpacked;
    for (const KeptValue& value : call.keep) {
      packed.push_back(value.snapshot ? concat(text.calls, ".snapshot(", value.name, ')')
                                      : value.name);
      unpacked.push_back(value.renamed.empty() ? value.name : names_.fresh("kept_" + value.name));
      for (const Span use : value.renamed) substitute_text(use, unpacked.back());
    }
    if (!packed.empty()) text.packed = value_or_tuple(packed);
    text.target = packed.empty() ? unused_name_ : value_or_tuple(unpacked);
    return text;
  }

  void print(const Node& statement, const std::string& indent) override {
    if (std::ranges::find(contract_.own_exchanges, statement.span) !=
        contract_.own_exchanges.end()) {
      call_line(indent, "raise RuntimeError",
                {concat("f\"{type(", method_.receiver,
                        ").__name__}: turn off its own EP to use epweave's\"")},
                {});
    }
    for (const auto& [site, text] : loops_) {
      const auto part = std::ranges::find(site->second_half, statement.span);
      if (part == site->second_half.begin()) print_add(statement, *site, text, indent);
      if (part != site->second_half.end()) return;
      if (site->loop != statement.span) continue;
      print_halves(statement, *site, text, indent);
      return;
    }
    if (statement.is("return_statement") && !calls_.empty() && is_own(statement)) {
      print_return(statement, indent);
    } else {
      copy(statement, indent);
    }
  }

  [[nodiscard]] bool is_own(const Node& statement) const {
    const Node* scope = &statement;
    while (!opens_scope(*scope)) scope = scope->parent;
    return scope == method_.node;
  }

  void print_return(const Node& statement, const std::string& indent) {
    std::string value = "None";
    if (!statement.children.empty()) {
      const Node& returned = *statement.children.front();
      value = render(index().with_star(returned), indent);
      if (returned.is("expression_list")) value = concat('(', value, ')');
    }
    comments_above(statement, indent);
    line(indent, concat("return ", finished(value), comment_after(statement.span.end)));
  }

  // `name = expert(rows)` needs no statement in the second half: the loop can assign the name.
  [[nodiscard]] static const Node* direct_target(const Node& statement, const SplitLoop& site) {
    const Node& assignment = *statement.children.front();
    const bool direct = site.second_half.size() > 1 && statement.shape == "$" &&
                        assignment.is("assignment") && assignment.shape == "$=$" &&
                        assignment.get("left").is("identifier") &&
                        unparenthesized(assignment.get("right")).span == site.call.call;
    return direct ? &assignment.get("left") : nullptr;
  }

  void call_line(const std::string& indent, const std::string& head,
                 const std::vector<std::string>& arguments, const std::string& comment) {
    line(indent, layout_.call(indent, head, arguments) + comment);
  }

  void print_add(const Node& statement, const SplitLoop& site, const CallText& text,
                 const std::string& indent) {
    comments_above(statement, indent);
    const bool direct = direct_target(statement, site) != nullptr;
    std::vector arguments{render(site.call.expert, indent), render(site.call.rows, indent)};
    if (!text.packed.empty()) arguments.push_back("keep=" + text.packed);
    call_line(indent, text.calls + ".add", arguments,
              direct ? comment_after(statement.span.end) : "");
  }

  void print_halves(const Node& loop, const SplitLoop& site, const CallText& text,
                    const std::string& indent) {
    comments_above(loop, indent);
    if (!site.guarded_writes.empty()) {
      call_line(
          indent, text.calls + ".guard",
          {"reads=" + tuple_text(site.guarded_reads), "writes=" + tuple_text(site.guarded_writes)},
          {});
    }
    copy_without_comments_above(loop, indent);

    const Node& first = *find_node(loop, [&](const Node& node) {
      return node.is("expression_statement") && node.span == site.second_half.front();
    });
    const Node* direct = direct_target(first, site);
    line(indent, concat("for ", direct != nullptr ? direct->text : output_name_, ", ", text.target,
                        " in ", text.calls, ".exchange():"));
    if (direct == nullptr) copy_without_comments_above(first, indent + unit());
    for (const Node* statement : first.parent->children) {
      if (std::ranges::find(site.second_half, statement->span) != site.second_half.end() &&
          statement != &first) {
        copy(*statement, indent + unit());
      }
    }
  }

  const FunctionInfo& method_;
  const MethodContract& contract_;
  const Layout& layout_;
  Names names_;
  std::string output_name_;
  std::string unused_name_;
  std::map<std::string, std::string> calls_;
  std::vector<std::pair<const SplitLoop*, CallText>> loops_;
};

}  // namespace

std::string print_branch(const SourceIndex& index, const FunctionInfo& method,
                         const MethodContract& contract, const Layout& layout,
                         std::string_view original) {
  if (!contract.regions.empty() &&
      std::holds_alternative<WholeMethod>(contract.regions.front().site)) {
    const std::string indent = layout.body_indent + layout.unit;
    std::vector<std::string> arguments = forwarded_arguments(method, 1);
    arguments.insert(arguments.begin(), concat(method.receiver, '.', original));
    const std::string head =
        concat("return ", method.receiver, '.', format::kBoundary, ".declared");
    return concat(indent, layout.call(indent, head, arguments), layout.newline);
  }
  BranchPrinter printer(index, method, contract, layout);
  printer.run(layout.body_indent + layout.unit);
  return printer.output();
}

}  // namespace epweave
