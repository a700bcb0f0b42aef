package web

import (
	"cmp"
	"slices"
	"time"

	"github.com/berth/berth/internal/control/ledger"
)

// ServiceOverview sums up all services, and has one page of them.
type ServiceOverview struct {
	Services int `json:"services"`
	// InTrouble counts those with any trouble. Troubles has the kinds that occur, the worst first.
	InTrouble int            `json:"inTrouble"`
	Troubles  []ServiceTally `json:"troubles"`
	// Items are in order of their trouble, and then of name.
	Items []ServiceRow `json:"items"`
	// Next, unless empty, is the value of "after" that gives the next page.
	Next string `json:"next"`
}

// ServiceTally says how many services have a trouble.
type ServiceTally struct {
	Trouble  Trouble `json:"trouble"`
	Services int     `json:"services"`
}

// ServiceRow is a service with its trouble, if it has one.
type ServiceRow struct {
	ledger.ServiceCount
	Trouble Trouble `json:"trouble,omitempty"`
	// Ports names its endpoints, and the others count what api.Service lists.
	Ports    []string `json:"ports"`
	Problems int      `json:"problems"`
	Clashes  int      `json:"clashes"`
}

// GoneFor is how long a service stays listed after its last claim.
const GoneFor = 24 * time.Hour

// SummarizeServices makes the overview of the services that have claims, and of
// those that had some within [GoneFor]. It uses both up, and leaves the rows' last fields empty.
func SummarizeServices(services []ledger.ServiceCount, hadClaims map[string]bool, want Selection) (ServiceOverview, error) {
	for _, s := range services {
		delete(hadClaims, s.Name)
	}
	for name := range hadClaims {
		services = append(services, ledger.ServiceCount{Name: name})
	}
	slices.SortFunc(services, func(a, b ledger.ServiceCount) int { return cmp.Compare(a.Name, b.Name) })
	kinds := []troubleKind[ledger.ServiceCount]{
		{"down", func(s ledger.ServiceCount) bool { return s.Published == 0 && s.Claims > 0 }},
		{"gone", func(s ledger.ServiceCount) bool { return s.Claims == 0 }},
		{"degraded", func(s ledger.ServiceCount) bool { return s.Published > 0 && s.Published < s.Claims }},
	}
	found, err := rank(services, func(s ledger.ServiceCount) string { return s.Name }, kinds, want)
	o := ServiceOverview{Services: len(services), InTrouble: found.inTrouble, Troubles: []ServiceTally{}, Items: []ServiceRow{}, Next: found.next}
	for _, t := range found.tallies {
		o.Troubles = append(o.Troubles, ServiceTally{t.trouble, t.count})
	}
	for _, r := range found.page {
		row := ServiceRow{ServiceCount: r.item}
		if len(r.troubles) > 0 {
			row.Trouble = r.troubles[0]
		}
		o.Items = append(o.Items, row)
	}
	return o, err
}
