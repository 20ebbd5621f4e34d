#include <doctest/doctest.h>

#include <algorithm>
#include <string>

#include "match/flow/effects.h"
#include "match/flow/lazy.h"
#include "match/rules/rules.h"
#include "syntax/nodes.h"

namespace epweave {
namespace {

const Vocabulary& vocabulary() {
  static const RuleSet rules({});
  return rules.vocabulary();
}

// The dataflow of `forward(self, x, y)`, whose statements are given one a line. Line 1 is the
// first.
class Method {
 public:
  explicit Method(const std::vector<std::string>& lines, const std::string& rest = "")
      : source_(concat("class A:\n def forward(self, x, y):\n  ", join(lines, "\n  "), '\n', rest)),
        index_(source_),
        info_(index_.class_info(*index_.class_named("A"))),
        context_{index_, vocabulary(), {}, {}},
        flow_(info_.methods.front()) {
    for (const FunctionInfo& method : info_.methods) context_.methods[method.name] = &method;
  }

  // The lines from which the last mention of `name` can have its value: 0 is the signature, and a
  // negative line is that of an earlier iteration.
  [[nodiscard]] std::set<long> sources(std::string_view name) const {
    std::set<long> lines;
    for (const Reach reach : flow_.reaching(last(name)).bindings) {
      const long line = line_of(*reach.binding->target);
      lines.insert(reach.around == nullptr ? line : -line);
    }
    return lines;
  }

  [[nodiscard]] bool maybe_unbound(std::string_view name) const {
    return flow_.reaching(last(name)).maybe_unbound;
  }

  [[nodiscard]] bool may_alias(std::string_view left, std::string_view right) const {
    const Aliases aliases(flow_, context_, nullptr, nullptr);
    return aliases.deep(aliases.of(last(left))).shares_source(aliases.of(last(right)));
  }

  [[nodiscard]] std::size_t aliases_of(std::string_view name) const {
    const Objects objects = Aliases(flow_, context_, nullptr, nullptr).of(last(name));
    return objects.direct.size() + objects.through.size();
  }

  // Whether every iteration of the loop around `expert(...)` has a value of its own in `name`.
  [[nodiscard]] bool is_private(std::string_view name) const {
    const Aliases aliases(flow_, context_, last("expert").parent, &loop().get("body"));
    return std::ranges::all_of(aliases.of(last(name)).direct,
                               [&](const Object& object) { return aliases.is_private(object); });
  }

  // The parameters, attributes and globals that the method surely or probably changes.
  [[nodiscard]] std::set<std::string> written() const {
    const Aliases aliases(flow_, context_, nullptr, nullptr);
    std::set<std::string> names;
    for (const Access& access : Effects(flow_, context_, aliases).of(body(), {}, nullptr)) {
      for (const Object& object : access.objects.direct) {
        if (access.writes() && !object.name.empty()) names.insert(object.name);
      }
    }
    return names;
  }

  [[nodiscard]] std::string_view lazily_read() const {
    const LazyRead found = lazy_read_in(loop(), flow_, context_);
    return found.reader == nullptr ? "" : found.variable->text;
  }

 private:
  [[nodiscard]] const Node& body() const { return flow_.function().body(); }
  [[nodiscard]] const Node& loop() const {
    return *find_in_scope(body(), {"for_statement"}).back();
  }

  [[nodiscard]] const Node& last(std::string_view name) const {
    const Node* found = &body();
    for (const Node* use : flow_.uses(body())) found = use->text == name ? use : found;
    REQUIRE(found != &body());
    return *found;
  }

  [[nodiscard]] long line_of(const Node& node) const {
    return std::ranges::count(std::string_view(source_).substr(0, node.span.begin), '\n') - 1;
  }

  std::string source_;
  SourceIndex index_;
  const ClassInfo& info_;
  ClassContext context_;
  Flow flow_;
};

using Lines = std::set<long>;
using Names = std::set<std::string>;

bool a_may_be_x(std::vector<std::string> lines) {
  lines.emplace_back("return a, x");
  return Method(lines).may_alias("a", "x");
}

}  // namespace

TEST_CASE("an assignment hides earlier ones only where it surely runs") {
  CHECK(Method({"x = 1", "x = 2", "return x"}).sources("x") == Lines{2});
  CHECK(Method({"if y:", " x = 2", "return x"}).sources("x") == Lines{0, 2});
  CHECK(Method({"if y:", " x = 2", "else:", " x = 4", "return x"}).sources("x") == Lines{2, 4});
  CHECK(Method({"if y:", " x = 2", "else:", " return x"}).sources("x") == Lines{0});
  CHECK(Method({"[x for x in y]", "return x"}).sources("x") == Lines{0});
}

TEST_CASE("a value can come from an earlier iteration") {
  CHECK(Method({"for i in y:", " f(x)", " x = i"}).sources("x") == Lines{0, -3});
  CHECK(Method({"for i in y:", " x = i", " f(x)"}).sources("x") == Lines{2});
}

TEST_CASE("a variable may be unbound") {
  CHECK(Method({"for i in y:", " a = i", "return a"}).maybe_unbound("a"));
  CHECK(Method({"a = 1", "del a", "return a"}).maybe_unbound("a"));
  CHECK_FALSE(Method({"with y:", " a = 1", "return a"}).maybe_unbound("a"));
}

TEST_CASE("views, containers and unseen calls can give their argument") {
  for (const char* line : {"a = x.view(-1)[0]", "a = {'k': [x]}", "a, b = x, y", "a = f(g(x))",
                           "a = y if y else x", "a = torch.add(y, y, out=x)", "a = +x"}) {
    CHECK_MESSAGE(a_may_be_x({line}), line);
  }
  CHECK(a_may_be_x({"a = []", "b = a", "b.append(x)"}));
  CHECK(a_may_be_x({"self.held = x", "a = self.held"}));
  CHECK(a_may_be_x({"x = torch.tensor(0)", "a = slice(x, 9)"}));
}

TEST_CASE("arithmetic, copies and metadata are new values") {
  for (const char* line : {"a = x * 2", "a = x.clone()", "b, a = x, y", "a = x.shape",
                           "a = y.to(x)", "a = torch.zeros_like(x)", "a = slice(len(x))"}) {
    CHECK_FALSE_MESSAGE(a_may_be_x({line}), line);
  }
}

TEST_CASE("a long chain of unseen calls keeps its origin in a few objects") {
  std::vector<std::string> lines{"a = x"};
  for (int link = 0; link < 200; ++link) lines.push_back(concat("a = f", link, "(a)"));
  lines.emplace_back("b = y.clone()");
  lines.emplace_back("return a, b, x");
  const Method method(lines);
  CHECK(method.may_alias("a", "x"));
  CHECK_FALSE(method.may_alias("a", "b"));
  CHECK(method.aliases_of("a") == 3);
}

TEST_CASE("only what an iteration makes is private to it") {
  const Method method({"early = x.clone()", "kept = []", "for expert in y:", " own = expert(x)",
                       " old = kept[0]", " kept.append(own)", " f(early, own, old)"});
  CHECK(method.is_private("own"));
  CHECK_FALSE(method.is_private("early"));
  CHECK_FALSE(method.is_private("old"));
}

TEST_CASE("writes are followed through views and the file's own functions") {
  CHECK(Method({"return torch.relu(x) + y.sum()"}).written().empty());
  CHECK(Method({"x.view(-1)[0] = 1"}).written() == Names{"x"});
  CHECK(Method({"return F.relu(y, inplace=True)"}).written() == Names{"y"});
  CHECK(Method({"return f(x)"}, "def f(t):\n return t * 2\n").written().empty());
  CHECK(Method({"return f(x)"}, "def f(t):\n return t.mul_(2)\n").written() == Names{"x"});
  CHECK(Method({"return f(x)"}).written() == Names{"x", "global f"});
}

TEST_CASE("a subclass's override counts for the method that it replaces") {
  const std::string helper = " def pre(self, t):\n  return t\n";
  const std::string replaced = " def pre(self, t):\n  self.scale = 2\n  return t\n";
  const std::vector<std::string> call{"return self.pre(x)"};
  CHECK(Method(call, helper + "class B(A):\n" + replaced).written() == Names{"self.scale"});
  CHECK(Method(call, helper + "class B:\n" + replaced).written().empty());
}

TEST_CASE("a generator or closure reads its variables when the loop advances it") {
  const auto read = [](const std::string& made, const std::string& change) {
    return std::string(Method({made, "for h in zip(y, a):", " " + change}).lazily_read());
  };
  CHECK(read("a = (x + 1 for _ in y)", "x = h") == "x");
  CHECK(read("a = iter(x[i] for i in y)", "x[0] += h") == "x");
  CHECK(read("a = map(lambda i: x * i, y)", "x.add_(h)") == "x");
  CHECK(read("def a(): yield x", "x = h") == "x");
  CHECK(read("a = (x + 1 for _ in y)", "b = h").empty());
  CHECK(read("a = list(x + 1 for _ in y)", "x = h").empty());
  CHECK(read("a = (x for x in y)", "x = h").empty());
  CHECK(read("a = (i for i in x)", "x = h").empty());
}

}  // namespace epweave
