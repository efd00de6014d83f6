# yaml-language-server: $schema=../docs/team.schema.json
format: 1
system_prompt: Answer questions about the shop. Ask the clerk for figures.
llm_conn_id: lead_llm
resources:
  orders:
    class: shop:Orders
    arguments: {file: orders.csv}
subagents:
  clerk:
    description: Finds one region's revenue.
    input_schema:
      type: object
      properties:
        region: {type: string}
      required: [region]
    timeout: 60
    plan:
      prompt: Revenue of the {region}
      llm_conn_id: clerk_llm
      toolsets: [orders]
