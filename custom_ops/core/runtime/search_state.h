// The host's side of a row's search: starting it, giving it slots, and reading what it has made.
#pragma once

#include "core/kernels/transfers.h"
#include "core/runtime/request.h"

namespace pf {

// Takes the row's memory, and makes its search ready for the step after its trail. If the batch
// has ever had several callers at once, a long prompt's pages are kept even before it is repeated.
void start_search(Backend& backend, Transfers& transfers, Row& row, bool in_company);

// Gives the rows' beams slots for their next `steps` tokens.
void grant_slots(Transfers& transfers, const std::vector<Row*>& rows, int steps);

// Brings the rows' trails up to date, after they have made at most `steps` tokens.
void follow(Transfers& transfers, const std::vector<Row*>& rows, int steps);

// The best hypotheses of each of these finished rows.
std::vector<std::vector<Output>> read_hypotheses(Transfers& transfers,
                                                 const std::vector<Row*>& rows);

}  // namespace pf
