package firewall

import (
	"cmp"
	"errors"
	"net/netip"

	"github.com/berth/berth/api"
)

// TableName is the name of Berth's one table, in the family inet.
const TableName = "berth"

// ErrBusy means that an agent keeps the table of this network namespace.
var ErrBusy = errors.New("a Berth agent already keeps the firewall of this network namespace")

// Listing is what the kernel holds.
type Listing struct {
	// Installed is false if there is no table.
	Installed bool           `json:"installed"`
	Ranges    []ListedRange  `json:"ranges"`
	Ports     []ListedPort   `json:"ports"`
	Access    []ListedAccess `json:"access,omitempty"`
	// Opened are the numbers that an operator has opened by hand.
	Opened api.Spans `json:"opened,omitzero"`
}

// ListedRange is a range in the kernel. One that is partly held back is listed
// once for each part, with the drops of both.
type ListedRange struct {
	Guard
	// Drops counts the packets dropped since the table was last built.
	Drops uint64 `json:"drops"`
}

// The values of [ListedPort.Action].
const (
	ActionOpen        = "open"
	ActionShut        = "shut"
	ActionTwin        = "twin"
	ActionOwn         = "own"
	ActionGuardTarget = "guardTarget"
	ActionForward     = "forward"
)

// ListedPort is a run of numbers that the kernel treats alike.
type ListedPort struct {
	Ports    api.Spans    `json:"ports"`
	Protocol api.Protocol `json:"protocol"`
	// Address is the one address at which the rule holds, or the unspecified
	// one for all of its family. Left out, the rule holds at every address.
	Address netip.Addr `json:"address,omitzero"`
	// Action is "open", "shut", "twin", "own", "forward" or "guardTarget". For the
	// last, Address and Ports are a target's.
	Action string `json:"action"`
	// Range is the range whose sources may reach the numbers.
	Range string `json:"range,omitempty"`
	// Allow has the port's own sources, if it has any.
	Allow string `json:"allow,omitempty"`
	// To is where the first number is forwarded.
	To netip.AddrPort `json:"to,omitzero"`
}

// The values of [ListedAccess.Action].
const (
	ActionGrant = "grant"
	ActionKeep  = "keep"
	actionBan   = "ban"
)

// Action says what the class does with its sources.
func (c AccessClass) Action() string {
	switch {
	case c.Kept:
		return ActionKeep
	case c.Grant:
		return ActionGrant
	}
	return actionBan
}

// ListedAccess is one network of a grant or a ban in the kernel.
type ListedAccess struct {
	// Action is "grant" or "ban".
	Action string       `json:"action"`
	Source netip.Prefix `json:"source"`
	// List, if set, is the named source that a ban is for, among the addresses of Source.
	List string `json:"list,omitempty"`
	// Range is empty for a ban from all.
	Range string `json:"range,omitempty"`
	// A grant holds for these ports, and perhaps at one address only, which may be a target's.
	Ports    api.Spans    `json:"ports,omitzero"`
	Protocol api.Protocol `json:"protocol,omitempty"`
	Address  netip.Addr   `json:"address,omitzero"`
	// Left is the time until the kernel ends it, and zero if it does not.
	Left api.Duration `json:"left,omitzero"`
	// Note has its name, who made it and why, as far as they fit.
	Note string `json:"note"`
}

func CompareListed(a, b ListedAccess) int {
	return cmp.Or(-cmp.Compare(a.Action, b.Action), cmp.Compare(a.Note, b.Note), a.Source.Compare(b.Source), cmp.Compare(a.Ports.String(), b.Ports.String()))
}
