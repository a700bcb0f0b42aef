package web

import (
	"fmt"
	"slices"
	"strings"
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor"
)

// Trouble is a condition of a node that an operator should see first.
type Trouble string

// anyTrouble selects the nodes that have a trouble of any kind.
const anyTrouble Trouble = "trouble"

// troubleKind reads one trouble from the status that the servers have decided.
type troubleKind struct {
	name Trouble
	in   func(api.NodeStatus) bool
}

// troubleKinds lists the troubles, the worst first.
func troubleKinds() []troubleKind {
	return []troubleKind{
		{"unguarded", func(s api.NodeStatus) bool { return s.Enforcement.Firewall == api.Unguarded }},
		{"unknown", func(s api.NodeStatus) bool { return s.Enforcement.Firewall == api.Unknown }},
		{"silent", func(s api.NodeStatus) bool { return s.Silent }},
		{"recovering", func(s api.NodeStatus) bool { return s.Recovering }},
		{"lagging", func(s api.NodeStatus) bool { return time.Duration(s.Lag) > doctor.Lagging }},
		// A change that is on its way to a live agent is no trouble.
		{"pending", func(s api.NodeStatus) bool { return s.Enforcement.Firewall == api.Pending && s.Enforcement.Settled }},
		{"draining", func(s api.NodeStatus) bool { return s.Draining }},
	}
}

// Overview sums up all nodes, and has one page of them.
type Overview struct {
	// Nodes counts all nodes, and InTrouble those with any trouble.
	Nodes     int `json:"nodes"`
	InTrouble int `json:"inTrouble"`
	// Confirming counts the nodes whose live agent has yet to confirm a change.
	Confirming int `json:"confirming"`
	// Troubles has the kinds that occur, the worst first.
	Troubles []TroubleCount `json:"troubles"`
	// Items are in order of their worst trouble, and then of name.
	Items []NodeRow `json:"items"`
	// Next, unless empty, is the value of "after" that gives the next page.
	Next string `json:"next"`
}

// TroubleCount says how many nodes have a trouble.
type TroubleCount struct {
	Trouble Trouble `json:"trouble"`
	Nodes   int     `json:"nodes"`
}

// NodeRow is a node with its troubles.
type NodeRow struct {
	Node     api.Node  `json:"node"`
	Troubles []Trouble `json:"troubles"`
}

// Selection says which nodes an [Overview] lists. The counts are of all nodes.
type Selection struct {
	// Only is a trouble, or "trouble" for any. Empty means all nodes.
	Only Trouble
	// Search is part of a name, in any letter case.
	Search string
	After  string
	// Limit is at least one.
	Limit int
}

// Summarize makes the overview of nodes that come in order of name, with their status.
func Summarize(nodes []api.Node, want Selection) (Overview, error) {
	kinds := troubleKinds()
	if err := want.check(kinds); err != nil {
		return Overview{}, err
	}
	o := Overview{Nodes: len(nodes), Troubles: []TroubleCount{}, Items: []NodeRow{}}
	counts := map[Trouble]int{}
	// The last rank is for nodes without trouble.
	byRank := make([][]NodeRow, len(kinds)+1)
	for _, n := range nodes {
		row, rank := NodeRow{Node: n, Troubles: []Trouble{}}, len(kinds)
		for i, kind := range kinds {
			if kind.in(n.Status) {
				row.Troubles = append(row.Troubles, kind.name)
				rank = min(rank, i)
				counts[kind.name]++
			}
		}
		if len(row.Troubles) > 0 {
			o.InTrouble++
		}
		if e := n.Status.Enforcement; e.Firewall == api.Pending && !e.Settled {
			o.Confirming++
		}
		// One row beyond the limit shows that there is a next page.
		if len(byRank[rank]) <= want.Limit && want.matches(row) && position(rank, row) > want.After {
			byRank[rank] = append(byRank[rank], row)
		}
	}
	for _, kind := range kinds {
		if counts[kind.name] > 0 {
			o.Troubles = append(o.Troubles, TroubleCount{kind.name, counts[kind.name]})
		}
	}
	o.Items, o.Next = firstPage(byRank, want.Limit)
	return o, nil
}

func firstPage(byRank [][]NodeRow, limit int) (page []NodeRow, next string) {
	page, last := []NodeRow{}, ""
	for rank, rows := range byRank {
		for _, row := range rows {
			if len(page) == limit {
				return page, last
			}
			page, last = append(page, row), position(rank, row)
		}
	}
	return page, ""
}

// position is a text that sorts as the overview does.
func position(rank int, row NodeRow) string { return fmt.Sprintf("%02d.%s", rank, row.Node.Name) }

func (s Selection) check(kinds []troubleKind) error {
	known := []Trouble{anyTrouble}
	for _, kind := range kinds {
		known = append(known, kind.name)
	}
	if s.Only != "" && !slices.Contains(known, s.Only) {
		return api.Errorf(api.CodeInvalid, "only=%.40s is not one of %v", s.Only, known).At("only")
	}
	return nil
}

func (s Selection) matches(row NodeRow) bool {
	chosen := s.Only == "" || s.Only == anyTrouble && len(row.Troubles) > 0 || slices.Contains(row.Troubles, s.Only)
	return chosen && strings.Contains(strings.ToLower(row.Node.Name), strings.ToLower(s.Search))
}
