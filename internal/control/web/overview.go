package web

import (
	"time"

	"github.com/berth/berth/api"
	"github.com/berth/berth/internal/doctor"
)

// nodeTroubles lists the troubles of a node, the worst first.
func nodeTroubles() []troubleKind[api.Node] {
	return []troubleKind[api.Node]{
		{"unguarded", func(n api.Node) bool { return n.Status.Enforcement.Firewall == api.Unguarded }},
		{"unknown", func(n api.Node) bool { return n.Status.Enforcement.Firewall == api.Unknown }},
		{"silent", func(n api.Node) bool { return n.Status.Silent }},
		{"recovering", func(n api.Node) bool { return n.Status.Recovering }},
		{"lagging", func(n api.Node) bool { return time.Duration(n.Status.Lag) > doctor.Lagging }},
		// A change that is on its way to a live agent is no trouble.
		{"pending", func(n api.Node) bool {
			return n.Status.Enforcement.Firewall == api.Pending && n.Status.Enforcement.Settled
		}},
		{"draining", func(n api.Node) bool { return n.Status.Draining }},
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

// Summarize makes the overview of nodes that come in order of name, with their status.
func Summarize(nodes []api.Node, want Selection) (Overview, error) {
	found, err := rank(nodes, func(n api.Node) string { return n.Name }, nodeTroubles(), want)
	o := Overview{Nodes: len(nodes), InTrouble: found.inTrouble, Troubles: []TroubleCount{}, Items: []NodeRow{}, Next: found.next}
	for _, n := range nodes {
		if e := n.Status.Enforcement; e.Firewall == api.Pending && !e.Settled {
			o.Confirming++
		}
	}
	for _, t := range found.tallies {
		o.Troubles = append(o.Troubles, TroubleCount{t.trouble, t.count})
	}
	for _, r := range found.page {
		o.Items = append(o.Items, NodeRow{r.item, r.troubles})
	}
	return o, err
}
