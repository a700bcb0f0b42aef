package api

// Report is an agent's account of what its node holds, for servers that have
// lost data. The node takes claims again once they have it.
type Report struct {
	// ID is the same for every page and every repeat of one report. It becomes
	// [NodeStatus.LastReport].
	ID string `json:"id"`
	// Agent is the ID of the agent that reports.
	Agent string `json:"agent,omitempty"`
	// Node registers a node that the servers do not know.
	Node *Node `json:"node,omitzero"`
	// History is all that the agent has seen, and ends at Epoch and Revision. Claims
	// that were stored within it, and that are not listed, are freed.
	History  History `json:"history,omitempty"`
	Epoch    string  `json:"epoch,omitempty"`
	Revision int64   `json:"revision,omitzero"`
	// Claims are as the servers last gave them, with their numbers.
	Claims []Claim `json:"claims,omitempty"`
	// A long report comes in pages, in order of the claims' names. After is the
	// last name of the page before, and More is set on all pages but the last.
	After string `json:"after,omitempty"`
	More  bool   `json:"more,omitzero"`
	// KeptRanges, on the last page, are the ranges that the agent has frozen.
	KeptRanges []KeptRange `json:"keptRanges,omitempty"`
	// Grants, on the last page, are those that the agent has. Any other that it has seen has ended.
	Grants []Grant `json:"grants,omitempty"`
}

// Holdings is an adapter's account of its claims on a node without an agent,
// after a backup was restored. They replace stored claims that have their numbers.
type Holdings struct {
	Claims []Claim `json:"claims,omitempty"`
}

// KeptRange is a range that an agent guards by its own definition, because the
// servers have lost that range, or have it in a looser form.
type KeptRange struct {
	Name  string `json:"name"`
	Ports Spans  `json:"ports"`
}

// MaxReportBytes takes the place of MaxRequestBytes for Holdings, and for a page of a Report.
const MaxReportBytes = 64 << 20
