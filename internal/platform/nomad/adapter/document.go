package adapter

import (
	"bytes"
	"cmp"
	"encoding/json"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"

	nomadapi "github.com/hashicorp/nomad/api"

	"github.com/berth/berth/internal/platform/nomad"
)

// Job is a job in the API's JSON, with all the fields and digits that it came with.
type Job struct {
	// request is the whole document, which has the job under "Job".
	request object
	// view is the job before any rewrite, with the namespace filled in.
	view job
}

// object is part of a foreign document. Nomad takes keys in any letter case.
type object map[string]any

func (o object) key(name string) string {
	if _, exact := o[name]; !exact {
		for key := range o {
			if strings.EqualFold(key, name) {
				return key
			}
		}
	}
	return name
}

func (o object) get(name string) any        { return o[o.key(name)] }
func (o object) set(name string, value any) { o[o.key(name)] = value }

// child returns the object under a key, which it adds if need be.
func (o object) child(name string) object {
	child, ok := o.get(name).(map[string]any)
	if !ok {
		child = map[string]any{}
		o.set(name, child)
	}
	return child
}

func (o object) list(name string) []any {
	list, _ := o.get(name).([]any)
	return list
}

// item returns an object of a list that the typed view shows to be there.
func (o object) item(name string, index int) object { return asObject(o.list(name)[index]) }

func asObject(value any) object {
	o, _ := value.(map[string]any)
	return o
}

// exactDecoder keeps every digit of a number.
func exactDecoder(data []byte) *json.Decoder {
	dec := json.NewDecoder(bytes.NewReader(data))
	dec.UseNumber()
	return dec
}

func (o object) text(name string) string {
	text, _ := o.get(name).(string)
	return text
}

func (o object) encode() ([]byte, error) {
	var out bytes.Buffer
	enc := json.NewEncoder(&out)
	enc.SetEscapeHTML(false)
	err := enc.Encode(o)
	return out.Bytes(), err
}

// ParseJob reads a job in the API's JSON, bare or inside "Job". Namespace is
// that of a job which names none.
func ParseJob(data []byte, namespace string) (*Job, error) {
	var request object
	dec := exactDecoder(data)
	if err := dec.Decode(&request); err != nil {
		line := bytes.Count(data, []byte("\n"))
		if syntax, ok := errors.AsType[*json.SyntaxError](err); ok {
			line = bytes.Count(data[:min(int(syntax.Offset), len(data))], []byte("\n"))
		}
		return nil, fmt.Errorf("line %d: %w", line+1, err)
	}
	if _, err := dec.Token(); !errors.Is(err, io.EOF) {
		return nil, errors.New("something follows the job; give one job at a time")
	}
	if asObject(request.get("Job")) == nil {
		request = object{"Job": map[string]any(request)}
	}
	j := &Job{request: request}
	return j, j.refresh(cmp.Or(namespace, nomadapi.DefaultNamespace))
}

// refresh reads the typed view from the document.
func (j *Job) refresh(namespace string) error {
	data, err := json.Marshal(j.request.get("Job"))
	j.view = job{}
	if err == nil {
		err = json.Unmarshal(data, &j.view)
	}
	if wrong, ok := errors.AsType[*json.UnmarshalTypeError](err); ok {
		return fmt.Errorf("%s cannot be a JSON %s", wrong.Field, wrong.Value)
	} else if err != nil {
		return err
	}
	if j.view.ID == "" {
		return errors.New("the job has no ID; give HCL, or JSON as `nomad job run -output` prints it")
	}
	j.view.Namespace = cmp.Or(j.view.Namespace, namespace)
	return nil
}

// MarshalJSON returns the job as `nomad job run -json` and /v1/jobs take it.
func (j *Job) MarshalJSON() ([]byte, error) { return j.request.encode() }

// ID returns the job's ID.
func (j *Job) ID() string { return j.view.ID }

func (j *Job) group(index int) object { return j.request.child("Job").item("TaskGroups", index) }

const (
	staticPorts  = "ReservedPorts"
	dynamicPorts = "DynamicPorts"
)

// takePort removes a port from a network and returns it, or nil.
func takePort(network object, label string) object {
	for _, name := range []string{staticPorts, dynamicPorts} {
		list := network.list(name)
		if i := slices.IndexFunc(list, func(p any) bool { return asObject(p).get("Label") == label }); i >= 0 {
			found := asObject(list[i])
			network.set(name, slices.Delete(list, i, i+1))
			return found
		}
	}
	return nil
}

// declarePort gives a network the port, keeping what else is said of it.
func declarePort(network object, want nomad.Port) {
	p := takePort(network, want.Label)
	if p == nil {
		p = object{"Label": want.Label}
	}
	p.set("Value", want.Static)
	p.set("To", want.To)
	p.set("HostNetwork", want.HostNetwork)
	name := dynamicPorts
	if want.Static != 0 {
		name = staticPorts
	}
	network.set(name, append(network.list(name), map[string]any(p)))
}
