package web

import (
	"fmt"
	"slices"
	"strings"

	"github.com/berth/berth/api"
)

// Trouble is a condition of a node or a service that an operator should see first.
type Trouble string

// anyTrouble selects those that have a trouble of any kind.
const anyTrouble Trouble = "trouble"

// troubleKind reads one trouble from what the servers have decided.
type troubleKind[T any] struct {
	name Trouble
	in   func(T) bool
}

// Selection says what an overview lists. Its counts are of all.
type Selection struct {
	// Only is a trouble, or "trouble" for any. Empty means all.
	Only Trouble
	// Search is part of a name, in any letter case.
	Search string
	After  string
	// Limit is at least one.
	Limit int
}

type ranked[T any] struct {
	item     T
	troubles []Trouble
	// position sorts as the overview does.
	position string
}

type tally struct {
	trouble Trouble
	count   int
}

type ranking[T any] struct {
	inTrouble int
	tallies   []tally
	page      []ranked[T]
	next      string
}

// rank counts the troubles of items that come in order of name, and picks a page of them. Both put the first kind first.
func rank[T any](items []T, name func(T) string, kinds []troubleKind[T], want Selection) (r ranking[T], err error) {
	known := []Trouble{anyTrouble}
	for _, kind := range kinds {
		known = append(known, kind.name)
	}
	if want.Only != "" && !slices.Contains(known, want.Only) {
		return r, api.Errorf(api.CodeInvalid, "only=%.40s is not one of %v", want.Only, known).At("only")
	}
	counts := make([]int, len(kinds))
	// The last rank is for those without trouble.
	byRank := make([][]ranked[T], len(kinds)+1)
	for _, item := range items {
		row, worst := ranked[T]{item: item, troubles: []Trouble{}}, len(kinds)
		for i, kind := range kinds {
			if kind.in(item) {
				row.troubles, worst = append(row.troubles, kind.name), min(worst, i)
				counts[i]++
			}
		}
		if len(row.troubles) > 0 {
			r.inTrouble++
		}
		// One row beyond the limit shows that there is a next page.
		if len(byRank[worst]) <= want.Limit && want.matches(name(item), row.troubles) {
			if row.position = fmt.Sprintf("%02d.%s", worst, name(item)); row.position > want.After {
				byRank[worst] = append(byRank[worst], row)
			}
		}
	}
	for i, kind := range kinds {
		if counts[i] > 0 {
			r.tallies = append(r.tallies, tally{kind.name, counts[i]})
		}
	}
	if r.page = slices.Concat(byRank...); len(r.page) > want.Limit {
		r.page, r.next = r.page[:want.Limit], r.page[want.Limit-1].position
	}
	return r, nil
}

func (s Selection) matches(name string, troubles []Trouble) bool {
	chosen := s.Only == "" || s.Only == anyTrouble && len(troubles) > 0 || slices.Contains(troubles, s.Only)
	return chosen && strings.Contains(strings.ToLower(name), strings.ToLower(s.Search))
}
