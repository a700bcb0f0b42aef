package adapter

import (
	"encoding/json"
	"fmt"
	"net/http"
	"slices"

	nomadapi "github.com/hashicorp/nomad/api"
)

const revertSuffix = "/revert"

// readVersion fetches the version that a revert asks for, as a request to register
// it. It returns an answer for the caller if there is nothing to check.
func (s *submission) readVersion() *reply {
	var asked nomadapi.JobRevertRequest
	if exactDecoder(s.body).Decode(&asked) != nil {
		return s.send(s.body) // Nomad refuses it, in its own words
	}
	answer := s.ask(http.MethodGet, jobPrefix+asked.JobID+"/versions", nil)
	switch answer.status {
	case http.StatusOK:
	case http.StatusNotFound:
		return s.send(s.body)
	case http.StatusForbidden:
		return textReply(answer.status, answer.body.String()+"; berth: the proxy reads the version to check its ports, so a revert also takes read-job")
	default:
		return answer
	}
	type version struct{ Version, JobModifyIndex uint64 }
	var list struct{ Versions []version }
	var whole struct{ Versions []json.RawMessage }
	if data := answer.body.Bytes(); json.Unmarshal(data, &list) != nil || json.Unmarshal(data, &whole) != nil {
		return textReply(http.StatusBadGateway, fmt.Sprintf("berth: Nomad's list of the versions of job %q cannot be read", asked.JobID))
	}
	// The current version comes first.
	i := slices.IndexFunc(list.Versions, func(v version) bool { return v.Version == asked.JobVersion })
	if i < 1 || asked.EnforcePriorVersion != nil && *asked.EnforcePriorVersion != list.Versions[0].Version {
		return s.send(s.body)
	}
	job, err := ParseJob(whole.Versions[i], "")
	if err != nil {
		return textReply(http.StatusBadGateway, fmt.Sprintf("berth: version %d of job %q cannot be read: %v", asked.JobVersion, asked.JobID, err))
	}
	// Nomad does the same to the version that it reverts to.
	job.request.child("Job").set("VersionTag", nil)
	job.request.child("Job").set("Stable", false)
	if asked.EnforcePriorVersion != nil {
		job.request["EnforceIndex"], job.request["JobModifyIndex"] = true, list.Versions[0].JobModifyIndex
	}
	s.job = job
	return nil
}
