package api

// Report tells a cluster that has lost data what a node holds, and lets the
// node take claims again. A report without an ID is an adapter's. It changes
// nothing unless a backup was restored, nor on a node whose agent has a say.
type Report struct {
	// Node, if set, registers a node that the cluster does not know.
	Node *Node `json:"node,omitzero"`
	// Epoch and Revision say as of when Claims is the node's whole list. Claims
	// that the cluster stored before then, and that are not listed, are freed.
	// Left out, only a backup's claims that collide with listed ones are freed.
	Epoch    string `json:"epoch,omitempty"`
	Revision int64  `json:"revision,omitzero"`
	// Claims are as the cluster last gave them, with their numbers.
	Claims []Claim `json:"claims,omitempty"`

	// Agents send the fields below.

	// ID is the same for every page and every repeat of one report. It becomes
	// [NodeStatus.LastReport].
	ID string `json:"id,omitempty"`
	// Agent is the ID of the agent that reports.
	Agent string `json:"agent,omitempty"`
	// History is all that the agent has seen, up to Epoch and Revision.
	History History `json:"history,omitempty"`
	// A long report comes in pages, in order of the claims' names. After is the
	// last name of the page before, and More is set on all pages but the last.
	After string `json:"after,omitempty"`
	More  bool   `json:"more,omitzero"`
	// KeptRanges, on the last page, are the ranges that the agent guards, and
	// that the cluster lacks or has in a looser form.
	KeptRanges []KeptRange `json:"keptRanges,omitempty"`
	// Grants, on the last page, are those that the agent has. Any other that it has seen has ended.
	Grants []Grant `json:"grants,omitempty"`
}

// KeptRange is a range that an agent guards by its own, newer definition.
type KeptRange struct {
	Name  string `json:"name"`
	Ports Spans  `json:"ports"`
}

// MaxReportBytes takes the place of MaxRequestBytes for a Report, or one page of it.
const MaxReportBytes = 64 << 20
