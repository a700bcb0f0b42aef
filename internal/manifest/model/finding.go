package model

import (
	"errors"
	"fmt"

	"github.com/berth/berth/internal/ports"
	"github.com/berth/berth/internal/yamldoc"
)

// Severity says how bad a finding is, of a manifest or of berth doctor's.
type Severity string

// The severities.
const (
	// Error is for what is broken now, such as a workload that cannot run as written.
	Error   Severity = "error"
	Warning Severity = "warning"
	// Note is for something to know, which fails nothing.
	Note Severity = "note"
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
	NotPermitted       Code = "sources_not_permitted"
	DuplicateName      Code = "duplicate_name"
)

// The codes of warnings.
const (
	NomadIgnoresSidecarPort Code = "nomad_ignores_sidecar_port"
	DuplicatePort           Code = "duplicate_port"
	CannotShareNode         Code = "cannot_share_node"
	Unguarded               Code = "unguarded_port"
	PartlyGuarded           Code = "partly_guarded_port"
	PlatformRejects         Code = "platform_rejects"
	MisplacedOption         Code = "misplaced_option"
	UnsupportedProtocol     Code = "unsupported_protocol"
	UnknownKind             Code = "unknown_kind"
	EmptyInput              Code = "empty_input"
	WorkloadRefMissing      Code = "workload_ref_missing"
	AmbiguousName           Code = "ambiguous_name"
	ProgramMissing          Code = "program_missing"
	NotRead                 Code = "not_read"
)

// The codes of notes.
const (
	SkippedTemplate Code = "skipped_template"
	SkippedFile     Code = "skipped_file"
	NoAgonesRange   Code = "no_agones_range"
	BuiltInRanges   Code = "built_in_ranges"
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
	case Unreadable, InvalidPort, RangeUnknown, RangeForbidden, OutsideRange, NeverFits, SelfCollision, ServicePortUnknown, DuplicateName, NotPermitted:
		severity = Error
	case SkippedTemplate, SkippedFile, NoAgonesRange, BuiltInRanges:
		severity = Note
	}
	return Finding{Severity: severity, Code: c, Source: at, Message: fmt.Sprintf(format, args...)}
}

// codedError is an error that becomes a finding of a certain code.
type codedError struct {
	error
	code Code
}

// Errorf returns an error for which [CodeOf] gives the code.
func (c Code) Errorf(format string, args ...any) error {
	return codedError{fmt.Errorf(format, args...), c}
}

// CodeOf returns the code of the finding for a refusal.
func CodeOf(err error) Code {
	if coded, ok := errors.AsType[codedError](err); ok {
		return coded.code
	}
	switch ports.ReasonOf(err) {
	case ports.UnknownRange:
		return RangeUnknown
	case ports.OutsideRange, ports.CrossesEdge, ports.WrongProtocol, ports.OutsideNetwork:
		return OutsideRange
	case ports.ForeignRange:
		return RangeForbidden
	}
	return InvalidPort
}

// NoSCTP is the message of [UnsupportedProtocol].
const NoSCTP = "Berth neither tracks nor guards SCTP, so this port is left out; guard it in another firewall"
