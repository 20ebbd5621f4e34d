#include "plan/layout.h"

#include <algorithm>
#include <numeric>

#include "contract/error.h"
#include "text/strings.h"

namespace epweave {
namespace {

// The nearest choices below and above, as flags.
void offer(std::string_view flag, std::int64_t wanted, const std::vector<std::int64_t>& choices,
           std::vector<std::string>& offers) {
  const auto above = std::ranges::upper_bound(choices, wanted);
  if (above != choices.begin()) offers.push_back(concat(flag, ' ', *(above - 1)));
  if (above != choices.end()) offers.push_back(concat(flag, ' ', *above));
}

void offer_worlds(std::int64_t world, std::int64_t step, std::vector<std::string>& offers) {
  std::vector<std::int64_t> choices{world / step * step, (world / step + 1) * step};
  std::erase_if(choices, [](std::int64_t size) { return size == 0 || size > kMostRanks; });
  offer("--world-size", world, choices, offers);
}

[[noreturn]] void impossible(const std::string& cause, const std::vector<std::string>& offers) {
  throw Error(
      codes::kImpossibleLayout,
      offers.empty() ? cause : concat(cause, "; the nearest possible: ", join(offers, ", ")));
}

}  // namespace

std::vector<std::int64_t> divisors_of(std::int64_t number) {
  std::vector<std::int64_t> divisors;
  for (std::int64_t low = 1; low * low <= number; ++low) {
    if (number % low != 0) continue;
    divisors.push_back(low);
    if (low * low != number) divisors.push_back(number / low);
  }
  std::ranges::sort(divisors);
  return divisors;
}

ParallelDims resolve_layout(const LayoutRequest& request) {
  const auto checked = [](std::string_view name, std::optional<std::int64_t> size) {
    if (size && (*size < 1 || *size > kMostRanks)) {
      impossible(concat(name, " must be from 1 to ", kMostRanks, ", not ", *size), {});
    }
    return size.value_or(1);
  };
  ParallelDims dims{.dp = checked("dp", request.dp),
                    .tp = checked("tp", request.tp),
                    .cp = checked("cp", request.cp),
                    .pp = checked("pp", request.pp),
                    .ep = checked("ep", request.ep),
                    .sequence_parallel = request.sequence_parallel,
                    .loss_parallel = request.loss_parallel};
  const std::int64_t fixed = checked("pp x cp x tp", dims.pp * dims.cp * dims.tp);
  const std::int64_t least_dp = dims.ep / std::gcd(dims.ep, dims.cp * dims.tp);
  const std::int64_t world =
      checked("the world size", request.world_size.value_or(fixed * request.dp.value_or(least_dp)));

  // Each offer changes one flag, and is possible with all the others as they are.
  std::vector<std::string> offers;
  const auto offer_axis = [&](std::string_view flag, std::int64_t ParallelDims::* axis) {
    std::vector<std::int64_t> choices = divisors_of(world);
    std::erase_if(choices, [&](std::int64_t size) {
      ParallelDims other = dims;
      other.*axis = size;
      if (!request.dp) other.dp = world / (other.pp * other.cp * other.tp);
      return other.world_size() != world || other.stage_size() % dims.ep != 0;
    });
    offer(flag, dims.*axis, choices, offers);
  };
  if (request.dp ? fixed * dims.dp != world : world % fixed != 0) {
    if (!request.dp) offer_worlds(world, fixed * least_dp, offers);
    if (request.dp && dims.dp % least_dp == 0)
      offers.push_back(concat("--world-size ", fixed * dims.dp));
    if (request.dp) offer_axis("--dp", &ParallelDims::dp);
    if (request.tp) offer_axis("--tp", &ParallelDims::tp);
    if (request.cp) offer_axis("--cp", &ParallelDims::cp);
    if (request.pp) offer_axis("--pp", &ParallelDims::pp);
    if (offers.empty())
      offers.push_back(concat("--world-size ", fixed * least_dp, " --dp ", least_dp));
    impossible(request.dp ? concat("pp x dp x cp x tp is ", fixed * dims.dp, ", but the world has ",
                                   world, " ranks")
                          : concat("pp x cp x tp is ", fixed,
                                   ", which does not divide the world of ", world, " ranks"),
               offers);
  }
  dims.dp = world / fixed;
  if (dims.stage_size() % dims.ep != 0) {
    offer("--ep", dims.ep, divisors_of(dims.stage_size()), offers);
    if (!request.dp) offer_worlds(world, fixed * least_dp, offers);
    impossible(
        concat("ep is ", dims.ep, ", which does not divide dp x cp x tp = ", dims.stage_size()),
        offers);
  }
  return dims;
}

}  // namespace epweave
