package model

import (
	"fmt"

	"github.com/berth/berth/internal/yamldoc"
)

// Severity says whether a finding stops a workload from running as written.
type Severity string

// The severities.
const (
	Error   Severity = "error"
	Warning Severity = "warning"
)

// Code names a kind of finding. Scripts rely on the values.
type Code string

// The codes of errors.
const (
	Unreadable         Code = "unreadable"
	InvalidPort        Code = "invalid_port"
	RangeUnknown       Code = "range_unknown"
	RangeForbidden     Code = "range_forbidden"
	OutsideRange       Code = "port_outside_range"
	NeverFits          Code = "never_fits"
	SelfCollision      Code = "self_collision"
	ServicePortUnknown Code = "service_port_unknown"
)

// The codes of warnings.
const (
	NomadIgnoresSidecarPort Code = "nomad_ignores_sidecar_port"
	DuplicatePort           Code = "duplicate_port"
	CannotShareNode         Code = "cannot_share_node"
	Unguarded               Code = "unguarded_port"
	PlatformRejects         Code = "platform_rejects"
	MisplacedOption         Code = "misplaced_option"
	UnsupportedProtocol     Code = "unsupported_protocol"
	UnknownKind             Code = "unknown_kind"
	EmptyInput              Code = "empty_input"
	WorkloadRefMissing      Code = "workload_ref_missing"
)

// Finding is something that is wrong with a manifest, or will surprise its author.
type Finding struct {
	Severity Severity       `json:"severity"`
	Code     Code           `json:"code"`
	Source   yamldoc.Source `json:"source"`
	// Message gives the cause and the fix.
	Message string `json:"message"`
}

// At makes a finding with the code's severity.
func (c Code) At(at yamldoc.Source, format string, args ...any) Finding {
	severity := Warning
	switch c {
	case Unreadable, InvalidPort, RangeUnknown, RangeForbidden, OutsideRange, NeverFits, SelfCollision, ServicePortUnknown:
		severity = Error
	}
	return Finding{Severity: severity, Code: c, Source: at, Message: fmt.Sprintf(format, args...)}
}
